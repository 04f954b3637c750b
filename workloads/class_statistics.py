"""Class statistics: all that is kept of a task's samples, in one space of features.

Gates, heads, reranking, novelty and families are all derived from them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from workloads.base import DROPPED, ClassMapping, Weights
from workloads.rows import Rows

MAX_EXACT_ROWS = 768
"""More rows than this are sketched before they are pooled, which a first answer may wait for."""
OVERSAMPLING = 64


@dataclass(frozen=True)
class ClassStatistics:
    """A count and a mean for each class, and one low-rank within-class scatter matrix.

    `a + b` is the statistics of both sets of samples, and `a - b` those of a's samples without b's.
    Both need the same classes in the same order, and are exact but for the truncation to a's rank.
    """

    counts: Tensor
    """[classes]. A class may have no samples."""
    means: Tensor
    """[classes, width]"""
    factor: Tensor
    """[rank, width]: orthogonal rows F, shortest first, such that FᵀF approximates the scatter."""
    squares: Tensor
    """[width]: the diagonal of the scatter, which is not truncated."""

    @classmethod
    def of(
        cls, features: Rows | Tensor, labels: Tensor, rank: int, mask: Tensor | None = None
    ) -> Self:
        """Compute the statistics of [samples, width] features, or of those that a mask selects.

        There is a class for each number up to the highest of the [samples] labels.
        """
        rows = torch.arange(len(labels)) if mask is None else mask.nonzero()[:, 0]
        width = features[rows[:1]].shape[1]
        counts = labels[rows].bincount(minlength=int(labels.max()) + 1).float()
        chunks, means = rows.split(width), torch.zeros(len(counts), width)
        for chunk in chunks:
            means.index_add_(0, labels[chunk], features[chunk] / counts[labels[chunk], None])
        residuals = (features[chunk] - means[labels[chunk]] for chunk in chunks)
        if len(chunks) == 1:  # with fewer samples than features, the scatter is never formed
            [few] = residuals
            return cls(
                counts, means, _factorise(few, torch.ones(len(few)), rank), few.square().sum(0)
            )
        scatter = torch.zeros(width, width)
        for part in residuals:
            scatter.addmm_(part.T, part)
        return cls(counts, means, _principal_rows(scatter, rank), scatter.diagonal().clone())

    @classmethod
    def pool(cls, parts: Sequence[Self], rank: int) -> Self:
        """Join the statistics of several tasks: all their classes, and the sum of the scatters."""
        rows = torch.cat([part.factor for part in parts])
        if len(rows) > max(MAX_EXACT_ROWS, rank + OVERSAMPLING):
            rows = _sketch(rows, rank + OVERSAMPLING)
        return cls(
            torch.cat([part.counts for part in parts]),
            torch.cat([part.means for part in parts]),
            _factorise(rows, torch.ones(len(rows)), rank),
            torch.stack([part.squares for part in parts]).sum(0),
        )

    def including(self, features: Rows | Tensor, labels: Tensor, mask: Tensor) -> Self:
        """Add the samples that a mask selects. Their labels are indices of these classes."""
        return self + self._like(features, labels, mask) if mask.any() else self

    def excluding(self, features: Tensor, labels: Tensor) -> Self:
        """Subtract [samples, width] features that were added under these labels."""
        return self - self._like(features, labels, None)

    def relabel(self, mapping: ClassMapping) -> Self:
        """Merge, drop, reorder or add classes.

        A dropped class's scatter cannot be told from the rest, so the covariance stays as it is.
        """
        targets = torch.tensor(mapping.targets)
        kept = targets != DROPPED
        targets, sizes, old_means = targets[kept], self.counts[kept], self.means[kept]
        counts = torch.zeros(len(mapping.classes)).index_add_(0, targets, sizes)
        weighted = old_means * (sizes / counts[targets].clamp(min=1))[:, None]
        means = torch.zeros(len(counts), weighted.shape[1]).index_add_(0, targets, weighted)
        gaps, share = old_means - means[targets], float(sizes.sum()) / max(1, self.samples)
        weights = torch.cat([torch.full((len(self.factor),), share), sizes])
        factor = _factorise(torch.cat([self.factor, gaps]), weights, len(self.factor))
        return type(self)(counts, means, factor, share * self.squares + sizes @ gaps.square())

    def __add__(self, other: Self) -> Self:
        return self._combine(other, 1)

    def __sub__(self, other: Self) -> Self:
        return self._combine(other, -1)

    @property
    def samples(self) -> float:
        """The number of samples in all classes."""
        return float(self.counts.sum())

    def non_empty(self) -> Self:
        """Leave out the classes that have no samples."""
        return replace(self, counts=self.counts[self.counts > 0], means=self.means[self.counts > 0])

    def leading(self, width: int) -> Self:
        """Keep only the first `width` features. The factor's rows are then no longer orthogonal."""
        return type(self)(
            self.counts, *(x[..., :width] for x in (self.means, self.factor, self.squares))
        )

    def save(self, prefix: str = "") -> Weights:
        """Return the tensors to store. The factor, which is most of the size, is in float16."""
        tensors = vars(self) | {"factor": self.factor.half()}
        return {prefix + name: tensor for name, tensor in tensors.items()}

    @classmethod
    def load(cls, weights: Weights, prefix: str = "") -> Self:
        """Read the tensors of `save`."""
        return cls(*(weights[prefix + field.name].float() for field in fields(cls)))

    def _like(self, features: Rows | Tensor, labels: Tensor, mask: Tensor | None) -> Self:
        """Compute other samples' statistics, with these classes and this rank."""
        own = self.of(features, labels, len(self.factor), mask)
        absent = len(self.counts) - len(own.counts)
        return replace(
            own, counts=F.pad(own.counts, (0, absent)), means=F.pad(own.means, (0, 0, 0, absent))
        )

    def _combine(self, other: Self, sign: int) -> Self:
        """Apply the pairwise update of Chan, Golub and LeVeque (1979) to every class."""
        added = sign * other.counts
        counts, gaps = self.counts + added, other.means - self.means
        shares = torch.where(counts > 0, added / counts, 0)
        gap_weights = self.counts * shares
        rows = torch.cat([self.factor, other.factor, gaps])
        signs = torch.tensor([1.0] * len(self.factor) + [sign] * len(other.factor))
        return type(self)(
            counts,
            (self.means + shares[:, None] * gaps) * (counts > 0)[:, None],
            _factorise(rows, torch.cat([signs, gap_weights]), len(self.factor)),
            (self.squares + sign * other.squares + gap_weights @ gaps.square()).clamp(min=0),
        )


def _factorise(rows: Tensor, weights: Tensor, rank: int) -> Tensor:
    """Return the principal rows of Σ w rrᵀ over the rows r, working in the space that they span."""
    if weights.min() >= 0 and len(rows) <= rows.shape[1]:  # the Gram matrix then has them too
        scaled = rows * weights.sqrt()[:, None]
        factor = torch.linalg.eigh((scaled @ scaled.T).double())[1].T[-rank:].float() @ scaled
    else:
        basis, coordinates = torch.linalg.qr(rows.T)
        factor = _principal_rows((coordinates * weights) @ coordinates.T, rank) @ basis.T
    return F.pad(factor, (0, 0, min(rank, rows.shape[1]) - len(factor), 0))


def _sketch(rows: Tensor, size: int) -> Tensor:
    """Reduce R to `size` rows, nearly keeping the leading part of RᵀR (Halko et al., 2011)."""
    start = torch.randn(len(rows), size, generator=torch.Generator().manual_seed(0))
    basis: Tensor = torch.linalg.qr(rows @ (rows.T @ start)).Q
    return basis.T @ rows


def _principal_rows(scatter: Tensor, rank: int) -> Tensor:
    """Return the leading eigenvectors as rows, each times the root of its eigenvalue."""
    values, vectors = torch.linalg.eigh(scatter.double())
    rows: Tensor = (vectors * values.clamp(min=0).sqrt()).T[-rank:].float()
    return rows
