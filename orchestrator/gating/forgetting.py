"""Estimates the share of an old task's inputs that a new linear gate would take.

The old inputs are gone, and draws from the old gate's own Gaussian flatter it: they lie where it
was fitted. So synthetic inputs are built from real ones. Each old class mean is given the residuals
of held-out samples of the nearest new class, and the results are routed as `predict` would route
them. docs/method.md has the reasons, and docs/results.md the estimate's error.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from orchestrator.gating.linear import TINY, LinearGates, leftover, solve, spread
from orchestrator.gating.overlap import class_size, distances, sample_variance
from orchestrator.gating.rivalry import ERROR_WEIGHT, NEIGHBOURS, SharedMetric
from workloads.base import VALIDATION_ONLY, GateData, Weights
from workloads.settings import GateSettings

OUT_OF_REACH = 2.0
"""A task loses nothing if the new gate misses its class means by this many of its usual errors."""
SAME_CLASS = 1.3
"""Two class means with a separation below this are of one class, if they also vary alike."""
FOREIGN_ERROR = 1.5
"""They vary alike if the new residuals get less than this many of the old gate's usual errors."""
SIZE_POWER = 0.75
"""Two tasks share a class's inputs in the ratio of their numbers of samples, to this power."""
ENOUGH_RESIDUALS = 400
"""No more folds are held out once there are so many."""
RESIDUALS_PER_FOLD = 1024


class _Fold(NamedTuple):
    gate: Weights
    """The new gate, fitted without this fold."""
    means: Tensor
    """[classes, width]: that gate's, or NaN for a class that it lacks."""
    classes: Tensor
    """[held-out samples]"""
    residuals: Tensor
    """[held-out samples, width]"""


def shares_taken(
    old: Mapping[str, Weights], new: Weights, data: GateData, settings: GateSettings
) -> dict[str, float]:
    """For each old task that is within the new gate's reach. `data` is what `new` was fitted to."""
    errors = {name: LinearGates.one(new).errors(gate["means"]) for name, gate in old.items()}
    fitted = data.groups[data.folds != VALIDATION_ONLY]
    sizes = fitted.unique(return_counts=True)[1]
    estimates = {
        name: _Estimate(gate, new, sizes, settings)
        for name, gate in old.items()
        if errors[name].min() < OUT_OF_REACH * gate["usual_error"]
    }
    for fold in _folds(new, data, settings) if estimates else ():
        metric = _metric([fold.gate, *old.values()], settings)
        for estimate in estimates.values():
            estimate.add(fold, metric)
    return {name: estimate.share() for name, estimate in estimates.items()}


class _Estimate:
    """One old task's loss, class by class."""

    def __init__(self, old: Weights, new: Weights, sizes: Tensor, settings: GateSettings) -> None:
        self._old, self._gate, self._settings = old, LinearGates.one(old), settings
        gaps, self._nearest = distances(new, old["means"]).min(1)
        self._old_size, self._new_sizes = class_size(old), sizes[self._nearest]
        self._variance, self._new_samples = sample_variance(new), new["samples"]
        noise = self._variance * (1 / self._old_size + 1 / self._new_sizes)
        self._is_same = gaps < SAME_CLASS * noise
        self._lost, self._routed, self._errors = torch.zeros(3, len(gaps))
        self._generator = torch.Generator().manual_seed(0)

    def add(self, fold: _Fold, metric: SharedMetric) -> None:
        """Route synthetic inputs that are made from one fold's residuals."""
        classes, rows = (self._nearest[:, None] == fold.classes).nonzero().T
        order = torch.randperm(len(rows), generator=self._generator)
        classes, rows = (each[order[: 2 * RESIDUALS_PER_FOLD]] for each in (classes, rows))
        if not len(rows):
            return
        means = self._old["means"][classes]
        gaps = fold.means[fold.classes[rows]] - means
        residuals = _mirrored(fold.residuals[rows], gaps, leftover(fold.gate, gaps))
        errors = self._gate.errors(means + residuals)[:, 0]
        inputs = self._true_means(fold)[classes] + self._like_its_own(means, residuals, errors)
        self._lost.index_add_(0, classes, self._is_lost(inputs, fold.gate, metric).float())
        self._routed.index_add_(0, classes, torch.ones(len(classes)))
        self._errors.index_add_(0, classes, errors)

    def share(self) -> float:
        """Between means of one class, the simulation is too sensitive, and their sizes decide."""
        routed = self._routed.clamp(min=1)
        varies_alike = self._errors / routed < FOREIGN_ERROR * self._old["usual_error"]
        by_size = 1 / (1 + (self._old_size / self._new_sizes) ** SIZE_POWER)
        return float(torch.where(self._is_same & varies_alike, by_size, self._lost / routed).mean())

    def _true_means(self, fold: _Fold) -> Tensor:
        """The mean of the smaller class is the noisier, so the truth is nearer the other's."""
        means, theirs = self._old["means"], fold.means[self._nearest]
        size = self._new_sizes * fold.gate["samples"] / self._new_samples
        gaps = distances(fold.gate, means).amin(1)
        gaps = gaps.maximum(self._variance * (1 / self._old_size + 1 / size))
        steps = self._variance * (1 / self._old_size - 1 / size) / gaps
        return means + steps[:, None] * (theirs - means)

    def _like_its_own(self, means: Tensor, residuals: Tensor, errors: Tensor) -> Tensor:
        """The residuals, changed so that the old gate has its usual error on them."""
        directions = spread(self._old, self._settings.shrinkage)
        draws = torch.randn(len(means), len(directions), generator=self._generator) @ directions
        usual, borrowed = self._old["usual_error"], errors.mean()
        if borrowed < FOREIGN_ERROR * usual:
            return residuals * (usual / borrowed).sqrt()
        drawn = self._gate.errors(means + draws).mean()
        share = ((usual - drawn) / (borrowed - drawn).clamp(min=TINY)).clamp(0, 1)
        return share.sqrt() * residuals + (1 - share).sqrt() * draws

    def _is_lost(self, inputs: Tensor, new: Weights, metric: SharedMetric) -> Tensor:
        """Experts' confidences are left out: the new one is not trained yet."""
        lead = (self._gate.errors(inputs) / LinearGates.one(new).errors(inputs))[:, 0].log()
        portraits = [metric.portrait(new), metric.portrait(self._old)]
        theirs, own = metric.likeness(inputs, portraits).T
        is_close = lead.abs().exp() <= 1 + self._settings.wake_margin
        return torch.where(is_close, ERROR_WEIGHT * lead + theirs - own, lead) > 0


def _mirrored(residuals: Tensor, gaps: Tensor, normals: Tensor) -> Tensor:
    """A residual that strays from the new class towards the old one is made to do the reverse.

    Every other one is reflected along the gap between the two means, and the rest are negated:
    nothing says which way the old class strays in other directions.
    """
    along = (residuals * normals).sum(1) / (gaps * normals).sum(1).clamp(min=TINY)
    mirrored = -residuals
    mirrored[::2] = (residuals - 2 * along[:, None] * gaps)[::2]
    return mirrored


def _folds(new: Weights, data: GateData, settings: GateSettings) -> Iterator[_Fold]:
    fitted, seen = data.folds != VALIDATION_ONLY, 0
    groups = data.groups[fitted].unique()
    for number in data.folds.unique():
        kept = fitted & (data.folds != number)
        gate = solve(data, kept, settings) | {"scale": new["scale"]}
        means = torch.full_like(new["means"], torch.nan)
        means[torch.isin(groups, data.groups[kept])] = gate["means"]
        rows = ((data.folds == number) & torch.isin(data.groups, data.groups[kept])).nonzero()[:, 0]
        rows = rows[:: 1 + len(rows) // RESIDUALS_PER_FOLD]
        classes = torch.searchsorted(groups, data.groups[rows])
        yield _Fold(gate, means, classes, data.features[rows] - means[classes])
        if (seen := seen + len(rows)) >= ENOUGH_RESIDUALS:
            return


def _metric(gates: list[Weights], settings: GateSettings) -> SharedMetric:
    """Round the first gate, as the router would make it."""
    errors = [float(LinearGates.one(gate).errors(gates[0]["means"]).sum()) for gate in gates]
    nearest = [0, *sorted(range(1, len(gates)), key=errors.__getitem__)][:NEIGHBOURS]
    return SharedMetric(
        [gates[n] for n in nearest], [errors[n] for n in nearest], settings.shrinkage
    )
