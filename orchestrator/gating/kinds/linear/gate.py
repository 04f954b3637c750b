"""The default gate: a regularised linear autoencoder around the task's class means.

For a residual r = x - mean, the code is z = E r and the error is |r|² - |z|², at the mean that
minimises it. The rows of E are the principal directions of the training residuals, each scaled by
sqrt(s / (s + shrinkage)) for its variance s. That is the closed-form optimum of
|r - D z|² + shrinkage |z|², as in probabilistic PCA, so a gate needs no gradient descent.

A gate is stored as the class statistics that this needs. docs/store.md lists its tensors.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from orchestrator.gating.kinds.base import (
    FittedGate,
    GateKind,
    GateLookup,
    GateStack,
    Novelty,
    OldGate,
    Shares,
)
from orchestrator.gating.kinds.linear.calibration import HeldOut, calibrate
from orchestrator.gating.kinds.linear.forgetting import simulate_forgetting
from orchestrator.gating.kinds.linear.format1 import (
    Format1Reranker,
    is_format_1,
    recover_statistics,
)
from orchestrator.gating.kinds.linear.label_errors import LabelErrors
from orchestrator.gating.kinds.linear.novelty import (
    centres,
    held_out_scores,
    novelty_scores,
    projections,
    signals,
)
from orchestrator.gating.kinds.linear.overlap import Overlap
from orchestrator.gating.kinds.linear.reranker import Reranker
from orchestrator.gating.kinds.linear.shift import classify_shift
from orchestrator.gating.kinds.linear.statistics import (
    EPSILON,
    apply_metric,
    encoder_of,
    training_error,
)
from orchestrator.gating.routes import Route, Score, redistribute, softmax
from orchestrator.schemas import Shift
from workloads.base import VALIDATION_ONLY, GateData, Weights, validation_mask
from workloads.class_statistics import ClassStatistics
from workloads.discriminant import Discriminant
from workloads.settings import GateSettings


class LinearGate(GateKind):
    """For wide features with a mean square of about 1, such as a backbone's."""

    has_means = True

    def __init__(self, settings: GateSettings) -> None:
        super().__init__(settings)
        self._reranker = Reranker(settings)
        self._format_1_reranker = Format1Reranker(settings.temperature)

    def fit(self, data: GateData) -> FittedGate:
        """Solve for the gate, and set its scale and novelty threshold by cross-validation."""
        return self.extend({}, data)

    def extend(self, old: Weights, data: GateData) -> FittedGate:
        """Fit a gate to the data and its prior, which is from the `old` gate if there is one."""
        trainable, settings = data.folds != VALIDATION_ONLY, self.settings
        share = float(trainable.sum() / data.counts(trainable).sum())
        shifts = _mean_shifts(data)
        solve = partial(self._solve, data, old.get("shifts", shifts).lerp(shifts, share))
        errors, held_out, label_errors = self._cross_validate(data, solve)

        gate = solve(trainable)
        if old:
            training = training_error(gate, settings.shrinkage)
            held_out = held_out.after(old, gate, share, settings.shrinkage)
        else:
            chunks = data.features.chunks(trainable)
            training = float(torch.cat([self.score(gate, x) for _, x in chunks]).mean())
        gate |= calibrate(held_out, training, settings)
        validation_error = gate["scale"] * errors[validation_mask(data.folds)].mean()
        return FittedGate(
            gate, float(validation_error), label_errors.suspects(), label_errors.noise()
        )

    def load(self, gate: Weights) -> Weights:
        """Derive the encoder and the class projections from the gate's statistics."""
        if "projections.weight" in gate:
            return gate
        if is_format_1(gate):
            gate = gate | recover_statistics(gate, self.settings.shrinkage)
        statistics = ClassStatistics.load(gate)
        discriminant = Discriminant(statistics, self.settings.feature_blocks, self.settings.ridge)
        projections = discriminant.projections(statistics)
        encoder = encoder_of(gate, self.settings.shrinkage)
        derived = {"encoder": encoder} | centres(gate, encoder)
        if "threshold" in gate:
            derived["held_out_scores"] = held_out_scores(gate, self.settings.known_quantile)
        return gate | derived | projections.state_dict(prefix="projections.")

    def pack(self, gate: Weights) -> GateStack:
        """Precompute the terms of `errors`.

        With M = I - EᵀE, the error at a = class mean + augmentation shift is xᵀMx - 2 xᵀMa + aᵀMa.
        M a is linear in a, so it is needed for each mean and each shift, not for each pair.
        """
        encoder = encoder_of(gate, self.settings.shrinkage).half()
        # The task's centre goes with the shifts, so that the means are small enough to round.
        rounded, centre = {"encoder": encoder.float()}, gate["means"].mean(0)
        means, shifts = gate["means"] - centre, gate["shifts"] + centre
        projected = apply_metric(rounded, torch.cat([means, shifts]))
        projected_means, projected_shifts = projected.split([len(means), len(shifts)])
        squares = (means * projected_means).sum(1, True) + (shifts * projected_shifts).sum(1)
        tensors = {
            "encoders": encoder[None],  # [gates, rank, width]
            "scales": gate["scale"][None].clone(),  # [gates]
            "classes": torch.tensor([len(means)]),  # [gates]
            "projected_shifts": projected_shifts[None],  # [gates, shifts, width]
            "projected_means": projected_means,  # [classes of all gates, width]
            "offsets": squares + 2 * means @ projected_shifts.T,  # [classes of all gates, shifts]
        }
        return GateStack(self, tensors)

    def errors(self, packed: Weights, features: Tensor) -> Tensor:
        """Score all the gates in three matrix products."""
        x, encoders = features.to(packed["scales"]), packed["encoders"]
        codes = F.linear(x, encoders.flatten(0, 1).float()).unflatten(1, encoders.shape[:2])
        quadratic = x.square().sum(1, keepdim=True) - codes.square().sum(2)  # [batch, gates]
        shifts, offsets = packed["projected_shifts"], packed["offsets"]
        by_shift = F.linear(x, shifts.flatten(0, 1)).unflatten(1, shifts.shape[:2])
        by_mean = F.linear(x, packed["projected_means"])
        if len(encoders) == 1:
            nearest = offsets.sub(by_shift + by_mean[..., None], alpha=2).amin((1, 2))[:, None]
        else:
            owners = torch.repeat_interleave(packed["classes"])
            by_class = offsets.sub(by_shift[:, owners] + by_mean[..., None], alpha=2).amin(2)
            nearest = torch.full_like(quadratic, torch.inf).scatter_reduce_(
                1, owners.expand_as(by_class), by_class, "amin"
            )
        return torch.clamp((quadratic + nearest) * packed["scales"], min=EPSILON).cpu()

    def novelty(self, gate: Weights, features: Tensor) -> Novelty:
        """Compare each input's novelty score with those of the task's held-out data."""
        gate = self.load(gate)
        scores = novelty_scores(gate, signals(gate, features, self.settings.feature_splits))
        return Novelty.of(scores, gate["threshold"], gate["held_out_scores"])

    def shift(self, gate: Weights, features: Tensor) -> Shift:
        """Compare the group's distance from the task's classes with that between them."""
        return classify_shift(self.load(gate), features, self.settings.feature_splits)

    def route(
        self, features: Tensor, scores: Sequence[Sequence[Score]], gates: GateLookup
    ) -> list[Route]:
        """Rerank the tasks whose gates are nearly as good as the best."""
        temperature, margin = self.settings.temperature, 1 + self.settings.rerank_margin
        close = [[each for each in own if each.error <= margin * own[0].error] for own in scores]
        is_old = cache(lambda task: is_format_1(gates.stored(gates.file(task))))
        contested = {
            row: own
            for row, own in enumerate(close)
            if len(own) > 1 and not all(is_old(task) for _, task in own)
        }
        logits = self._reranker.rerank(features, contested, gates)

        def route_of(row: int) -> Route:
            odds = softmax({task: -math.log(error) / temperature for error, task in scores[row]})
            tasks, weight = tuple(task for _, task in close[row]), 0.0
            if row in logits:
                odds = redistribute(odds, shares := softmax(logits[row]))
                tasks = (max(sorted(shares), key=shares.__getitem__),)
            elif len(tasks) > 1:
                old = self._format_1_reranker
                odds = redistribute(odds, softmax(old.rerank(features[row], close[row], gates)))
                weight = old.confidence_weight
            return Route(odds, tasks, confidence_weight=weight)

        routes = list(map(route_of, range(len(scores))))
        contenders = [route.contenders for route in routes]
        found = self._reranker.reliabilities(features, scores, close, contenders, gates)
        return [route._replace(reliabilities=own) for route, own in zip(routes, found, strict=True)]

    def estimate_overlap(
        self, old: Mapping[str, OldGate], new: Weights, data: GateData
    ) -> dict[str, Shares]:
        """Route synthetic samples of each old task, and held-out samples of the new one."""
        gates = {task: self.load(gate.weights) for task, gate in old.items()}
        solve = partial(self._solve, data, new["shifts"])
        overlap = Overlap(self, solve, gates, self.load(new), data)
        lost, confused = simulate_forgetting(overlap), overlap.confusion()
        return {task: Shares(lost[task], confused[task]) for task in overlap.old}

    def _cross_validate(
        self, data: GateData, solve: Callable[[Tensor], Weights]
    ) -> tuple[Tensor, HeldOut, LabelErrors]:
        """Score each sample on a gate fitted without it. Returns errors, signals and suspects."""
        trainable, splits = data.folds != VALIDATION_ONLY, self.settings.feature_splits
        errors, label_errors = torch.empty(len(trainable)), LabelErrors(data.groups)
        measured = torch.empty(len(trainable), len(splits) + 2)
        few = max((len(each.rows) for each in data.augmentations), default=0)
        augmented = torch.empty(len(data.augmentations), few, len(splits) + 2)
        for fold in data.folds.unique():
            gate = self.load(solve(kept := trainable & (data.folds != fold)))
            classes = data.counts(kept).nonzero()[:, 0]
            for rows, features in data.features.chunks(data.folds == fold):
                errors[rows] = self.score(gate, features)
                measured[rows] = signals(gate, features, splits)
                label_errors.update(rows, projections(gate, features), classes)
            for augmentation, own in zip(data.augmentations, augmented, strict=True):
                unseen = data.folds[augmentation.rows] == fold
                own[unseen] = signals(gate, augmentation.features[unseen], splits)
        held_out = HeldOut.of(float(errors.mean()), measured, augmented)
        return errors, held_out, label_errors

    def _solve(self, data: GateData, shifts: Tensor, mask: Tensor) -> Weights:
        """Return the stored tensors of a gate for the samples that a mask selects, unscaled."""
        if data.prior:
            statistics = data.prior.including(data.features, data.groups, mask)
        else:
            statistics = ClassStatistics.of(data.features, data.groups, self.settings.rank, mask)
        return statistics.non_empty().save() | {"shifts": shifts, "scale": torch.tensor(1.0)}


def _mean_shifts(data: GateData) -> Tensor:
    """Return [1 + augmentations, width]: no change, then each one's mean change to the features."""
    shifts = [(each.features - data.features[each.rows]).mean(0) for each in data.augmentations]
    return torch.stack([torch.zeros(data.features.width), *shifts])
