"""Finds training samples whose labels look wrong, from their held-out class projections."""

import torch
from torch import Tensor

MARGIN = 0.5
"""How far another class must lead a sample's own, over a usual sample's projection on its class."""
MIN_OUTLIER_Z = 2.5
"""A hard task has many such samples. Wrong labels also stand out by this many robust deviations."""
MAD_TO_DEVIATION = 1.4826
MIN_NOISE_SHARE = 0.03
"""Fewer outliers than this do an expert no harm, and may be the hard samples that it needs."""


class LabelErrors:
    """Collects, fold by fold, how far each sample lies towards a class other than its own."""

    def __init__(self, labels: Tensor) -> None:
        self._labels, self._likeliest = labels, labels.clone()
        self._own, self._other = torch.full((2, len(labels)), torch.nan)

    def update(self, rows: Tensor, projections: Tensor, classes: Tensor) -> None:
        """Take some samples' [rows, classes] projections, from a gate that has these classes."""
        is_own = self._labels[rows, None] == classes
        self._other[rows], likeliest = projections.where(~is_own, -torch.inf).max(1)
        self._likeliest[rows] = classes[likeliest]
        self._own[rows] = (projections * is_own).sum(1).where(is_own.any(1), torch.nan)

    def suspects(self) -> dict[int, int]:
        """Return each doubtful sample with the class that it looks like, worst first."""
        margins = self._margins().nan_to_num(0)
        rows = margins.argsort(descending=True, stable=True)[: int((margins > MARGIN).sum())]
        return dict(zip(rows.tolist(), self._likeliest[rows].tolist(), strict=True))

    def noise(self) -> list[int]:
        """Return the suspects that are outliers, if there are enough to mislead an expert."""
        margins = self._margins()
        deviation = MAD_TO_DEVIATION * (margins - (usual := margins.nanmedian())).abs().nanmedian()
        is_noise = (margins > MARGIN) & (margins > usual + MIN_OUTLIER_Z * deviation)
        shares = self._labels.bincount(is_noise.float()) / self._labels.bincount()
        is_noise &= shares[self._labels] < 0.5  # otherwise the class is real, and only hard
        return (
            is_noise.nonzero()[:, 0].tolist() if is_noise.float().mean() >= MIN_NOISE_SHARE else []
        )

    def _margins(self) -> Tensor:
        usual = torch.fmax(self._own, self._other).nanmedian().abs()
        return torch.div(self._other - self._own, usual)
