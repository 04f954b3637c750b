"""Estimates the share of an old task's inputs that a new linear gate would take.

The old inputs are gone, and samples from the old gate's own Gaussian would favour it, since they
lie where it was fitted. So synthetic samples are built from real ones: each old class mean is given
the residuals of held-out samples of the nearest new class. They are then routed as `predict` would
route them. docs/method.md has the steps, and docs/results.md the estimate's error.
"""

import torch
from torch import Tensor

from orchestrator.gating.kinds.linear.overlap import MAX_SAMPLES_PER_FOLD, Fold, Overlap
from orchestrator.gating.kinds.linear.statistics import (
    EPSILON,
    apply_metric,
    covariance_factor,
    distances_to_means,
    sample_variance,
)
from workloads.base import Weights

SAME_CLASS_SEPARATION = 1.3
"""Two class means are of one class if they are within this many times their sampling variance."""
FOREIGN_ERROR_RATIO = 1.5
"""Residuals are out of distribution if the old gate errs on them by this many times its usual."""
SMALL_TASK_PENALTY = 50.0
"""For a class that two tasks hold, a task of n samples has log-odds lower by this over n."""


def simulate_forgetting(overlap: Overlap) -> dict[str, float]:
    """Return the share that each old task near the new gate would lose."""
    estimates = {task: _TaskEstimate(overlap, gate) for task, gate in overlap.old.items()}
    for fold in overlap.folds:
        for estimate in estimates.values():
            estimate.update(fold)
    return {task: estimate.share() for task, estimate in estimates.items()}


class _TaskEstimate:
    """Accumulates one old task's lost share over the folds, class by class."""

    def __init__(self, overlap: Overlap, old: Weights) -> None:
        self._old, self._score, self._route = old, overlap.kind.score, overlap.route
        gaps, self._nearest = distances_to_means(new := overlap.new, old["means"]).min(1)
        self._old_sizes, self._new_sizes = old["counts"], new["counts"][self._nearest]
        self._variance, self._new_samples = sample_variance(new), new["counts"].sum()
        noise = self._variance * (1 / self._old_sizes + 1 / self._new_sizes)
        self._has_same_mean = gaps < SAME_CLASS_SEPARATION * noise
        self._lost, self._routed, self._errors = torch.zeros(3, len(gaps))
        self._generator = torch.Generator().manual_seed(0)

    def update(self, fold: Fold) -> None:
        """Make synthetic samples from one fold's residuals, and route them."""
        classes, rows = (self._nearest[:, None] == fold.classes).nonzero().T
        order = torch.randperm(len(rows), generator=self._generator)
        classes, rows = (each[order[: 2 * MAX_SAMPLES_PER_FOLD]] for each in (classes, rows))
        if not len(rows):
            return
        means = self._old["means"][classes]
        new_means = fold.means[fold.classes[rows]]
        gaps = new_means - means
        residuals = _mirror(fold.features[rows] - new_means, gaps, apply_metric(fold.gate, gaps))
        errors = self._score(self._old, means + residuals)
        samples = self._corrected_means(fold)[classes] + self._rescale(means, residuals, errors)
        is_lost = self._route(samples, fold, [self._old]).argmax(1) == 0
        self._lost.index_add_(0, classes, is_lost.float())
        self._routed.index_add_(0, classes, torch.ones(len(classes)))
        self._errors.index_add_(0, classes, errors)

    def share(self) -> float:
        """Average over classes. For one that both tasks hold, their sizes predict it better."""
        routed = self._routed.clamp(min=1)
        has_same_spread = self._errors / routed < FOREIGN_ERROR_RATIO * self._old["usual_error"]
        size_gap = 1 / self._old_sizes.sum() - 1 / self._new_samples
        by_size = torch.sigmoid(SMALL_TASK_PENALTY * size_gap)
        is_shared = self._has_same_mean & has_same_spread
        return float(torch.where(is_shared, by_size, self._lost / routed).mean())

    def _corrected_means(self, fold: Fold) -> Tensor:
        """Move the old means by their expected sampling error, less that of the new means.

        A mean of n samples is σ²/n further from everything than the true mean is. Stepping
        σ² (1/n_old - 1/n_new) / gap² of the way to the new mean gives samples that same bias.
        """
        means, new_means = self._old["means"], fold.means[self._nearest]
        new_sizes = self._new_sizes * fold.gate["counts"].sum() / self._new_samples
        gaps = distances_to_means(fold.gate, means).amin(1)
        gaps = gaps.maximum(self._variance * (1 / self._old_sizes + 1 / new_sizes))
        steps = self._variance * (1 / self._old_sizes - 1 / new_sizes) / gaps
        return means + steps[:, None] * (new_means - means)

    def _rescale(self, means: Tensor, residuals: Tensor, errors: Tensor) -> Tensor:
        """Give the old gate its usual error: by scaling, or by mixing in its own Gaussian."""
        factor = covariance_factor(self._old)
        draws = torch.randn(len(means), len(factor), generator=self._generator) @ factor
        usual, observed = self._old["usual_error"], errors.mean()
        if observed < FOREIGN_ERROR_RATIO * usual:
            return residuals * (usual / observed).sqrt()
        drawn = self._score(self._old, means + draws).mean()
        share = ((usual - drawn) / (observed - drawn).clamp(min=EPSILON)).clamp(0, 1)
        return share.sqrt() * residuals + (1 - share).sqrt() * draws


def _mirror(residuals: Tensor, gaps: Tensor, normals: Tensor) -> Tensor:
    """Turn residuals that point from the new class towards the old one the other way round.

    Every other one is reflected along the gap between the two means, and the rest are negated,
    since nothing says which way the old class varies in other directions.
    """
    along = (residuals * normals).sum(1) / (gaps * normals).sum(1).clamp(min=EPSILON)
    mirrored = -residuals
    mirrored[::2] = (residuals - 2 * along[:, None] * gaps)[::2]
    return mirrored
