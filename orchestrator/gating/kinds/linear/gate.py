"""The default gate: a regularised linear autoencoder around the task's class means.

For a residual r = x - mean, the code is z = E r and the error is |r|² - |z|², at the mean that
minimises it. The rows of E are the principal directions of the training residuals, each scaled by
sqrt(s / (s + shrinkage)) for its variance s. That is the closed-form optimum of
|r - D z|² + shrinkage |z|², as in probabilistic PCA, so a gate needs no gradient descent.

A gate is stored as the class statistics that this needs. docs/store.md lists its tensors.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from orchestrator.gating.kinds.base import (
    FittedGate,
    GateKind,
    GateLookup,
    GateStack,
    OldGate,
    Shares,
)
from orchestrator.gating.kinds.linear.forgetting import simulate_forgetting
from orchestrator.gating.kinds.linear.format1 import (
    Format1Reranker,
    is_format_1,
    recover_statistics,
)
from orchestrator.gating.kinds.linear.novelty import novelty, signals
from orchestrator.gating.kinds.linear.overlap import Overlap
from orchestrator.gating.kinds.linear.reranker import Reranker
from orchestrator.gating.kinds.linear.statistics import EPSILON, apply_metric, encoder_of
from orchestrator.gating.routes import Route, Score, redistribute, softmax
from workloads.base import VALIDATION_ONLY, GateData, Weights, validation_mask
from workloads.class_statistics import ClassStatistics
from workloads.discriminant import Discriminant
from workloads.hardware import best_dtype
from workloads.settings import GateSettings

COARSE_RANK = 16
AUGMENTED_KNOWN_QUANTILE = 0.9
"""The least share of held-out inputs that must pass as known under each augmentation."""


class LinearGate(GateKind):
    """For wide features with a mean square of about 1, such as a backbone's."""

    def __init__(self, settings: GateSettings) -> None:
        super().__init__(settings)
        self._reranker = Reranker(settings)
        self._format_1_reranker = Format1Reranker(settings.temperature)

    def fit(self, data: GateData) -> FittedGate:
        """Solve for the gate, and set its scale and novelty threshold by cross-validation."""
        trainable, splits = data.folds != VALIDATION_ONLY, self.settings.feature_splits
        held_out_errors = torch.empty(len(trainable))
        held_out = torch.empty(len(trainable), len(splits) + 2)
        augmented = [torch.empty(len(each.rows), len(splits) + 2) for each in data.augmentations]
        for fold in data.folds.unique():
            gate = self.load(self._solve(data, trainable & (data.folds != fold)))
            for rows, features in data.features.chunks(data.folds == fold):
                held_out_errors[rows] = self.score(gate, features)
                held_out[rows] = signals(gate, features, splits)
            for augmentation, own in zip(data.augmentations, augmented, strict=True):
                unseen = data.folds[augmentation.rows] == fold
                own[unseen] = signals(gate, augmentation.features[unseen], splits)

        gate = self._solve(data, trainable)
        training = torch.cat([self.score(gate, x) for _, x in data.features.chunks(trainable)])
        # With few samples, the training error is too low and the held-out error about as much too
        # high. Their midpoint estimates the error with ample data. Scaling every gate to that stops
        # a large task from winning inputs just by being large.
        gate["usual_error"] = (training.mean() + held_out_errors.mean()) / 2
        gate["scale"] = gate["usual_error"] / held_out_errors.mean()
        gate["usual_misses"] = torch.stack([held_out.mean(0), held_out.std(0) + EPSILON])
        limits = [novelty(gate, own).quantile(AUGMENTED_KNOWN_QUANTILE) for own in augmented]
        limits.append(novelty(gate, held_out).quantile(self.settings.known_quantile))
        gate["threshold"] = torch.stack(limits).max()
        return FittedGate(
            gate, float(gate["scale"] * held_out_errors[validation_mask(data.folds)].mean())
        )

    def load(self, gate: Weights) -> Weights:
        """Derive the encoder and the class projections from the gate's statistics."""
        if "projections.weight" in gate:
            return gate
        if is_format_1(gate):
            gate = gate | recover_statistics(gate, self.settings.shrinkage)
        statistics = ClassStatistics.load(gate)
        projections = Discriminant(statistics, self.settings.feature_blocks).projections(statistics)
        derived = {"encoder": encoder_of(gate, self.settings.shrinkage)}
        return gate | derived | projections.state_dict(prefix="projections.")

    def pack(self, gate: Weights, coarse: bool = False) -> GateStack:
        """Precompute the terms of `errors`. A coarse gate keeps only its main directions.

        With M = I - EᵀE, the error at a = class mean + augmentation shift is xᵀMx - 2 xᵀMa + aᵀMa.
        M a is linear in a, so it is needed for each mean and each shift, not for each pair.
        """
        dtype = best_dtype(torch.device("cpu")) if coarse else torch.float32
        encoder = encoder_of(gate, self.settings.shrinkage)
        encoder = encoder[-COARSE_RANK:].to(dtype) if coarse else encoder.half()
        # The task's centre goes with the shifts, so that the means are small enough to round.
        rounded, centre = {"encoder": encoder.float()}, gate["means"].mean(0)
        means, shifts = gate["means"] - centre, gate["shifts"] + centre
        projected_means, projected_shifts = (apply_metric(rounded, x) for x in (means, shifts))
        squares = (means * projected_means).sum(1, True) + (shifts * projected_shifts).sum(1)
        tensors = {
            "encoders": encoder[None].clone(),  # [gates, rank, width]
            "scales": gate["scale"][None].clone(),  # [gates]
            "classes": torch.tensor([len(means)]),  # [gates]
            "projected_shifts": projected_shifts[None],  # [gates, shifts, width]
            "projected_means": projected_means.to(dtype),  # [classes of all gates, width]
            "offsets": squares + 2 * means @ projected_shifts.T,  # [classes of all gates, shifts]
        }
        return GateStack(self, tensors)

    def errors(self, packed: Weights, features: Tensor) -> Tensor:
        """Score all the gates in three matrix products."""
        x = features.to(packed["scales"]).T
        rounded = x.to(packed["projected_means"].dtype)
        encoders, gate_of_class = packed["encoders"], torch.repeat_interleave(packed["classes"])
        codes = encoders.flatten(0, 1).to(rounded.dtype) @ rounded
        codes = codes.unflatten(0, encoders.shape[:2])
        quadratic = x.square().sum(0) - codes.float().square().sum(1)  # [gates, batch]
        by_shift = (
            packed["offsets"][..., None] - (2 * (packed["projected_shifts"] @ x))[gate_of_class]
        )
        by_class = by_shift.amin(1).sub_(packed["projected_means"] @ rounded, alpha=2)
        nearest = torch.full_like(quadratic, torch.inf).scatter_reduce_(
            0, gate_of_class[:, None].expand_as(by_class), by_class, "amin"
        )
        return torch.clamp((quadratic + nearest).T * packed["scales"], min=EPSILON).cpu()

    def is_known(self, gate: Weights, features: Tensor) -> Tensor:
        """Compare each input's novelty score with the threshold from the task's held-out data."""
        gate = self.load(gate)
        measured = signals(gate, features, self.settings.feature_splits)
        return novelty(gate, measured) <= gate["threshold"]

    def route(self, features: Tensor, scores: Sequence[Score], gates: GateLookup) -> Route:
        """Rerank the tasks whose gates are nearly as good as the best."""
        temperature = self.settings.temperature
        probabilities = softmax({task: -math.log(error) / temperature for error, task in scores})
        limit = scores[0].error * (1 + self.settings.rerank_margin)
        close = [score for score in scores if score.error <= limit]
        tasks = tuple(task for _, task in close)
        reliabilities = {
            winner: {
                rival: self._reranker.reliability(features, winner, rival, gates)
                for rival in probabilities
                if rival != winner and (rival in tasks or gates.overlap(winner, rival))
            }
            for winner in tasks
        }
        if len(close) == 1:
            return Route(probabilities, tasks, reliabilities)
        if all(is_format_1(gates.weights(gates.file(task))) for task in tasks):
            reranker = self._format_1_reranker
            shares = softmax(reranker.rerank(features, close, gates))
            probabilities = redistribute(probabilities, shares)
            return Route(probabilities, tasks, reliabilities, reranker.confidence_weight)
        shares = softmax(self._reranker.rerank(features, close, gates))
        winner = max(sorted(shares), key=shares.__getitem__)
        return Route(redistribute(probabilities, shares), (winner,), reliabilities)

    def estimate_overlap(
        self, old: Mapping[str, OldGate], new: Weights, data: GateData
    ) -> dict[str, Shares]:
        """Route synthetic samples of each old task, and held-out samples of the new one."""
        gates = {task: self.load(gate.weights) for task, gate in old.items()}
        overlap = Overlap(self, partial(self._solve, data), gates, self.load(new), data)
        lost, confused = simulate_forgetting(overlap), overlap.confusion()
        return {task: Shares(lost[task], confused[task]) for task in overlap.old}

    def _solve(self, data: GateData, mask: Tensor) -> Weights:
        """Return the stored tensors of a gate for the samples that a mask selects, unscaled."""
        statistics = ClassStatistics.of(data.features, data.groups, self.settings.rank, mask)
        shifts = [(each.features - data.features[each.rows]).mean(0) for each in data.augmentations]
        return statistics.non_empty().save() | {
            "shifts": torch.stack([torch.zeros(data.features.width), *shifts]),
            "scale": torch.tensor(1.0),
        }
