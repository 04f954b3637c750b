"""Estimates the share of an old task's inputs that a new linear gate would take.

The old inputs are gone, and samples from the old gate's own Gaussian would favour it, since they
lie where it was fitted. So synthetic samples are built from real ones: each old class mean is given
the residuals of held-out samples of the nearest new class. They are then routed as `predict` would
route them. docs/method.md has the steps, and docs/results.md the estimate's error.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from orchestrator.gating.kinds.linear.reranker import ERROR_WEIGHT, NEIGHBOURS, PooledMetric
from orchestrator.gating.kinds.linear.statistics import (
    EPSILON,
    apply_metric,
    class_size,
    covariance_factor,
    distances_to_means,
    sample_variance,
)
from workloads.base import VALIDATION_ONLY, GateData, Weights
from workloads.settings import GateSettings

MAX_ERROR_RATIO = 2.0
"""An old task is skipped if the new gate's error on its class means is this many times its own."""
SAME_CLASS_SEPARATION = 1.3
"""Two class means are of one class if they are within this many times their sampling variance."""
FOREIGN_ERROR_RATIO = 1.5
"""Residuals are out of distribution if the old gate errs on them by this many times its usual."""
SIZE_POWER = 0.75
"""Two tasks share a class's inputs in the ratio of their numbers of samples, to this power."""
ENOUGH_RESIDUALS = 400
"""No more folds are held out once there are this many residuals."""
MAX_RESIDUALS_PER_FOLD = 1024


class _Fold(NamedTuple):
    """One cross-validation fold of the new task."""

    gate: Weights
    """The new gate, fitted without this fold."""
    means: Tensor
    """[classes, width]: that gate's class means, with NaN for a class that it lacks."""
    classes: Tensor
    """[held-out samples] class indices."""
    residuals: Tensor
    """[held-out samples, width]: each sample less its class mean."""


@dataclass(frozen=True)
class ForgettingSimulation:
    """Runs the estimate, given the operations of a linear gate."""

    settings: GateSettings
    score: Callable[[Weights, Tensor], Tensor]
    """Gives one gate's [batch] errors."""
    solve: Callable[[Tensor], Weights]
    """Fits a gate to the new task's samples that a mask selects."""

    def run(self, old: Mapping[str, Weights], new: Weights, data: GateData) -> dict[str, float]:
        """Return the share that each old task near the new gate would lose."""
        sizes = data.groups[data.folds != VALIDATION_ONLY].unique(return_counts=True)[1]
        estimates = {
            task: _TaskEstimate(self, gate, new, sizes)
            for task, gate in old.items()
            if self.score(new, gate["means"]).min() < MAX_ERROR_RATIO * gate["usual_error"]
        }
        for fold in self._folds(new, data) if estimates else ():
            metric = self._metric([fold.gate, *old.values()])
            for estimate in estimates.values():
                estimate.update(fold, metric)
        return {task: estimate.share() for task, estimate in estimates.items()}

    def _folds(self, new: Weights, data: GateData) -> Iterator[_Fold]:
        trainable, residuals = data.folds != VALIDATION_ONLY, 0
        groups = data.groups[trainable].unique()
        for number in data.folds.unique():
            kept = trainable & (data.folds != number)
            gate = self.solve(kept) | {"scale": new["scale"]}
            means = torch.full_like(new["means"], torch.nan)
            means[torch.isin(groups, data.groups[kept])] = gate["means"]
            held_out = (data.folds == number) & torch.isin(data.groups, data.groups[kept])
            rows = held_out.nonzero()[:, 0]
            rows = rows[:: 1 + len(rows) // MAX_RESIDUALS_PER_FOLD]
            classes = torch.searchsorted(groups, data.groups[rows])
            yield _Fold(gate, means, classes, data.features[rows] - means[classes])
            if (residuals := residuals + len(rows)) >= ENOUGH_RESIDUALS:
                return

    def _metric(self, gates: list[Weights]) -> PooledMetric:
        """Pool the metric around the first gate, as the reranker would."""
        errors = [float(self.score(gate, gates[0]["means"]).sum()) for gate in gates]
        nearest = [0, *sorted(range(1, len(gates)), key=errors.__getitem__)][:NEIGHBOURS]
        pooled = [gates[index] for index in nearest]
        return PooledMetric(pooled, [errors[index] for index in nearest], self.settings.shrinkage)


class _TaskEstimate:
    """Accumulates one old task's lost share over the folds, class by class."""

    def __init__(
        self, simulation: ForgettingSimulation, old: Weights, new: Weights, new_sizes: Tensor
    ) -> None:
        self._old, self._score, self._settings = old, simulation.score, simulation.settings
        gaps, self._nearest = distances_to_means(new, old["means"]).min(1)
        self._old_size, self._new_sizes = class_size(old), new_sizes[self._nearest]
        self._variance, self._new_samples = sample_variance(new), new["samples"]
        noise = self._variance * (1 / self._old_size + 1 / self._new_sizes)
        self._has_same_mean = gaps < SAME_CLASS_SEPARATION * noise
        self._lost, self._routed, self._errors = torch.zeros(3, len(gaps))
        self._generator = torch.Generator().manual_seed(0)

    def update(self, fold: _Fold, metric: PooledMetric) -> None:
        """Make synthetic samples from one fold's residuals, and route them."""
        classes, rows = (self._nearest[:, None] == fold.classes).nonzero().T
        order = torch.randperm(len(rows), generator=self._generator)
        classes, rows = (each[order[: 2 * MAX_RESIDUALS_PER_FOLD]] for each in (classes, rows))
        if not len(rows):
            return
        means = self._old["means"][classes]
        gaps = fold.means[fold.classes[rows]] - means
        residuals = _mirror(fold.residuals[rows], gaps, apply_metric(fold.gate, gaps))
        errors = self._score(self._old, means + residuals)
        samples = self._corrected_means(fold)[classes] + self._rescale(means, residuals, errors)
        self._lost.index_add_(0, classes, self._is_lost(samples, fold.gate, metric).float())
        self._routed.index_add_(0, classes, torch.ones(len(classes)))
        self._errors.index_add_(0, classes, errors)

    def share(self) -> float:
        """Average over classes. For one that both tasks hold, their sizes predict it better."""
        routed = self._routed.clamp(min=1)
        has_same_spread = self._errors / routed < FOREIGN_ERROR_RATIO * self._old["usual_error"]
        by_size = 1 / (1 + (self._old_size / self._new_sizes) ** SIZE_POWER)
        is_shared = self._has_same_mean & has_same_spread
        return float(torch.where(is_shared, by_size, self._lost / routed).mean())

    def _corrected_means(self, fold: _Fold) -> Tensor:
        """Move the old means by their expected sampling error, less that of the new means.

        A mean of n samples is σ²/n further from everything than the true mean is. Stepping
        σ² (1/n_old - 1/n_new) / gap² of the way to the new mean gives samples that same bias.
        """
        means, new_means = self._old["means"], fold.means[self._nearest]
        new_sizes = self._new_sizes * fold.gate["samples"] / self._new_samples
        gaps = distances_to_means(fold.gate, means).amin(1)
        gaps = gaps.maximum(self._variance * (1 / self._old_size + 1 / new_sizes))
        steps = self._variance * (1 / self._old_size - 1 / new_sizes) / gaps
        return means + steps[:, None] * (new_means - means)

    def _rescale(self, means: Tensor, residuals: Tensor, errors: Tensor) -> Tensor:
        """Give the old gate its usual error: by scaling, or by mixing in its own Gaussian."""
        factor = covariance_factor(self._old, self._settings.shrinkage)
        draws = torch.randn(len(means), len(factor), generator=self._generator) @ factor
        usual, observed = self._old["usual_error"], errors.mean()
        if observed < FOREIGN_ERROR_RATIO * usual:
            return residuals * (usual / observed).sqrt()
        drawn = self._score(self._old, means + draws).mean()
        share = ((usual - drawn) / (observed - drawn).clamp(min=EPSILON)).clamp(0, 1)
        return share.sqrt() * residuals + (1 - share).sqrt() * draws

    def _is_lost(self, samples: Tensor, new: Weights, metric: PooledMetric) -> Tensor:
        """Route without the experts' confidences, since the new expert is not trained yet."""
        lead = (self._score(self._old, samples) / self._score(new, samples)).log()
        prototypes = [metric.prototypes(new), metric.prototypes(self._old)]
        to_new, to_old = metric.similarities(samples, prototypes).T
        is_close = lead.abs().exp() <= 1 + self._settings.rerank_margin
        return torch.where(is_close, ERROR_WEIGHT * lead + to_new - to_old, lead) > 0


def _mirror(residuals: Tensor, gaps: Tensor, normals: Tensor) -> Tensor:
    """Turn residuals that point from the new class towards the old one the other way round.

    Every other one is reflected along the gap between the two means, and the rest are negated,
    since nothing says which way the old class varies in other directions.
    """
    along = (residuals * normals).sum(1) / (gaps * normals).sum(1).clamp(min=EPSILON)
    mirrored = -residuals
    mirrored[::2] = (residuals - 2 * along[:, None] * gaps)[::2]
    return mirrored
