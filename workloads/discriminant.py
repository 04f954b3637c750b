"""Regularised linear discriminant analysis, on class statistics."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from workloads.class_statistics import ClassStatistics
from workloads.settings import RIDGE

FISHER_RATIO_RANGE = (1e-3, 10.0)
MIN_VARIANCE = 1e-4
"""For features with a mean square of about 1."""
MAX_NOISE_SHARE = 0.75
"""The most of a class mean's squared length that is put down to sampling noise."""
EPSILON = 1e-6


class Discriminant:
    """Compares features with class means, whitened by the within-class covariance plus a ridge.

    The features come in blocks, such as one for each layer of a backbone. A block's ridge is in
    inverse proportion to its Fisher ratio, so a block that does not tell these classes apart
    adds little noise.
    """

    def __init__(
        self, statistics: ClassStatistics, blocks: Sequence[int] = (), ridge: float = RIDGE
    ) -> None:
        """`blocks` are the indices that split the features. `ridge` is as in GateSettings."""
        statistics = statistics.non_empty()
        variances = statistics.squares / statistics.samples
        self._origin = statistics.means.mean(0)
        self._scales = (ridge * _ridge(statistics, variances, blocks)).rsqrt()
        # Scaled, the covariance is I + FᵀF. By the Woodbury identity its inverse is I - AᵀA.
        factor = statistics.factor * self._scales / statistics.samples**0.5
        root = torch.linalg.cholesky(torch.eye(len(factor)) + factor @ factor.T)
        self._axes: Tensor = torch.linalg.solve_triangular(root, factor, upper=False)
        self._sample_noise = (
            variances @ self._scales.square() - (factor @ self._axes.T).square().sum()
        )
        self._classes = len(statistics.counts)
        self._origin_noise = (self._sample_noise / statistics.counts).sum() / self._classes**2

    def prototypes(self, statistics: ClassStatistics) -> Tensor:
        """Return [classes, width + 1]: each class mean's unit direction and a bias, for `cosines`.

        Sampling noise lengthens a mean of few samples, and pulls the origin towards it. Both would
        cost a small class its inputs, so their expected values are taken out.
        """
        weights, squares = self._whiten(statistics.means)
        own = self._sample_noise / statistics.counts.clamp(min=1)
        bias = own / self._classes - self._origin_noise
        noise = (own - own / self._classes - bias).minimum(MAX_NOISE_SHARE * squares)
        lengths: Tensor = (squares - noise).sqrt()
        return torch.cat([weights, bias[:, None]], 1) / lengths[:, None]

    def cosines(self, features: Tensor, prototypes: Tensor) -> Tensor:
        """Return the [batch, classes] cosines between whitened features and prototypes."""
        centred = features - self._origin
        scaled = centred * self._scales
        squares = scaled.square().sum(1) - (scaled @ self._axes.T).square().sum(1)
        products = centred @ prototypes[:, :-1].T + prototypes[:, -1]
        return products / squares.clamp(min=EPSILON).sqrt()[:, None]

    def head(self, statistics: ClassStatistics) -> nn.Linear:
        """Return a linear classifier that ranks classes as `cosines` does.

        A class mean gets a logit of about 1 for its own class, however many samples there are.
        """
        lengths = self._whiten(statistics.non_empty().means)[1].sqrt()
        prototypes = self.prototypes(statistics) / lengths.mean()
        weight, bias = prototypes[:, :-1].contiguous(), prototypes[:, -1]
        return linear_layer(weight, bias - weight @ self._origin)

    def projections(self, statistics: ClassStatistics) -> nn.Linear:
        """Return the map to each class's coordinate: 1 at its mean, and 0 amid all the classes."""
        weights, squares = self._whiten(statistics.means)
        return linear_layer(weight := weights / squares[:, None], -weight @ self._origin)

    def _whiten(self, means: Tensor) -> tuple[Tensor, Tensor]:
        """Return Σ⁻¹m and mᵀΣ⁻¹m for each mean m, measured from the origin."""
        scaled = (means - self._origin) * self._scales
        solved = scaled - scaled @ self._axes.T @ self._axes
        return solved * self._scales, (solved * scaled).sum(1).clamp(min=EPSILON)


def linear_layer(weight: Tensor, bias: Tensor) -> nn.Linear:
    """Make a frozen linear layer from its [outputs, inputs] weight and its bias."""
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    layer.load_state_dict({"weight": weight, "bias": bias}, assign=True)
    return layer.requires_grad_(False)


def whitening(covariance: Tensor, ridge: float) -> Tensor:
    """Return the [width, width] Cholesky whitening matrix W of `covariance + ridge * I`.

    If x has that covariance, `x @ W` has the identity.
    """
    identity = torch.eye(len(covariance))
    root = torch.linalg.cholesky(covariance + ridge * identity)
    inverse: Tensor = torch.linalg.solve_triangular(root, identity, upper=False)
    return inverse.T


def _ridge(statistics: ClassStatistics, variances: Tensor, blocks: Sequence[int]) -> Tensor:
    def block_means(values: Tensor) -> Tensor:
        return torch.cat([part.mean().expand_as(part) for part in values.tensor_split(blocks)])

    within = block_means(variances) + MIN_VARIANCE
    between = block_means(statistics.means.var(0, correction=int(len(statistics.means) > 1)))
    ratios = (between / within - (1 / statistics.counts).mean()).clamp(*FISHER_RATIO_RANGE)
    # A feature's own variance is noisy, and zero for a dead unit: go halfway to its block's.
    return (variances + within) / 2 * ratios.mean() / ratios
