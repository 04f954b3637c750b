"""Finds training samples whose labels look wrong, from their held-out class projections."""

import torch
from torch import Tensor

MARGIN = 0.5
"""How far another class must lead a sample's own, over a usual sample's projection on its class."""


class LabelErrors:
    """Collects, fold by fold, how far each sample lies towards a class other than its own."""

    def __init__(self, labels: Tensor) -> None:
        self._labels, self._likeliest = labels, labels.clone()
        self._own, self._best = torch.full((2, len(labels)), torch.nan)

    def update(self, rows: Tensor, projections: Tensor, classes: Tensor) -> None:
        """Take some samples' [rows, classes] projections, from a gate that has these classes."""
        is_own = self._labels[rows, None] == classes
        self._best[rows], likeliest = projections.max(1)
        self._likeliest[rows] = classes[likeliest]
        self._own[rows] = (projections * is_own).sum(1).where(is_own.any(1), torch.nan)

    def suspects(self) -> dict[int, int]:
        """Return each doubtful sample with the class that it looks like, worst first."""
        margins = (self._best - self._own).nan_to_num(0) / self._best.nanmedian().abs()
        rows = margins.argsort(descending=True, stable=True)[: int((margins > MARGIN).sum())]
        return dict(zip(rows.tolist(), self._likeliest[rows].tolist(), strict=True))
