"""The default gate: a regularised linear autoencoder around the task's class means.

For a residual r = x - mean, the code is z = E r and the error is |r|² - |z|², at the mean that
minimises it. The rows of E are the principal directions of the training residuals, each scaled by
sqrt(s / (s + shrinkage)) for its variance s. That is the closed-form optimum of
|r - D z|² + shrinkage |z|², as in probabilistic PCA, so a gate needs no gradient descent.

docs/store.md lists a gate's tensors.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from orchestrator.gating.kinds.base import FittedGate, GateKind, GateLookup, GateStack, OldGate
from orchestrator.gating.kinds.linear.forgetting import ForgettingSimulation
from orchestrator.gating.kinds.linear.reranker import Reranker
from orchestrator.gating.kinds.linear.statistics import EPSILON, apply_metric
from orchestrator.gating.routes import Route, Score, softmax
from workloads.base import VALIDATION_ONLY, GateData, Weights, validation_mask
from workloads.hardware import best_dtype
from workloads.moments import moments
from workloads.settings import GateSettings

COARSE_RANK = 16
AUGMENTED_KNOWN_QUANTILE = 0.9
"""The least share of held-out inputs that must pass as known under each augmentation."""
CONFIDENCE_WEIGHT = 0.04
"""The weight of an expert's log confidence in reranking, beside the reranker's score."""
RERANK_SHARPNESS = 2.0
"""Reranking uses the gates' temperature divided by this."""


class LinearGate(GateKind):
    """For wide features with a mean square of about 1, such as a backbone's."""

    def __init__(self, settings: GateSettings) -> None:
        super().__init__(settings)
        self._reranker = Reranker(settings.shrinkage)

    def fit(self, data: GateData) -> FittedGate:
        """Solve for the gate, and set its scale and novelty threshold by cross-validation."""
        trainable = data.folds != VALIDATION_ONLY
        parts = len(self.settings.feature_splits) + 1
        held_out_errors, residuals = torch.empty(len(trainable)), torch.empty(len(trainable), parts)
        augmented = [torch.empty(len(each.rows), parts) for each in data.augmentations]
        for fold in data.folds.unique():
            gate = self._solve(data, trainable & (data.folds != fold))
            for rows, features in data.features.chunks(data.folds == fold):
                held_out_errors[rows] = self.score(gate, features)
                residuals[rows] = self._log_residuals(gate, features)
            for augmentation, own in zip(data.augmentations, augmented, strict=True):
                unseen = data.folds[augmentation.rows] == fold
                own[unseen] = self._log_residuals(gate, augmentation.features[unseen])

        gate = self._solve(data, trainable)
        training = torch.cat([self.score(gate, x) for _, x in data.features.chunks(trainable)])
        # With few samples, the training error is too low and the held-out error about as much too
        # high. Their midpoint estimates the error with ample data. Scaling every gate to that stops
        # a large task from winning inputs just by being large.
        gate["usual_error"] = (training.mean() + held_out_errors.mean()) / 2
        gate["scale"] = gate["usual_error"] / held_out_errors.mean()
        # [2, parts]: the mean and the standard deviation of the held-out log residuals.
        gate["usual_misses"] = torch.stack([residuals.mean(0), residuals.std(0) + EPSILON])
        limits = [_novelty(gate, own).quantile(AUGMENTED_KNOWN_QUANTILE) for own in augmented]
        limits.append(_novelty(gate, residuals).quantile(self.settings.known_quantile))
        gate["threshold"] = torch.stack(limits).max()
        return FittedGate(
            gate, float(gate["scale"] * held_out_errors[validation_mask(data.folds)].mean())
        )

    def pack(self, gate: Weights, coarse: bool = False) -> GateStack:
        """Precompute the terms of `errors`. A coarse gate keeps only its main directions.

        With M = I - EᵀE, the error at a = class mean + augmentation shift is xᵀMx - 2 xᵀMa + aᵀMa.
        M a is linear in a, so it is needed for each mean and each shift, not for each pair.
        """
        dtype = best_dtype(torch.device("cpu")) if coarse else torch.float32
        encoder = gate["encoder"][-COARSE_RANK:].to(dtype) if coarse else gate["encoder"].half()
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
        return _novelty(gate, self._log_residuals(gate, features)) <= gate["threshold"]

    def route(
        self, features: Tensor, scores: Sequence[Score], known: bool, gates: GateLookup
    ) -> Route:
        """Run the expert of every gate that is nearly as good as the best, and rerank those."""
        temperature = self.settings.temperature
        probabilities = softmax({task: -math.log(error) / temperature for error, task in scores})
        limit = scores[0].error * (1 + self.settings.rerank_margin)
        close = [score for score in scores if score.error <= limit]
        sharpness = RERANK_SHARPNESS / temperature
        reranked = self._reranker.rerank(features, close, gates)
        reliabilities = {
            winner: {
                rival: self._reranker.reliability(features, winner, rival, gates)
                for rival in probabilities
                if rival != winner and (rival in reranked or gates.overlap(winner, rival))
            }
            for winner in reranked
        }
        logits = {task: sharpness * score for task, score in reranked.items()}
        return Route(known, probabilities, logits, sharpness * CONFIDENCE_WEIGHT, reliabilities)

    def estimate_forgetting(
        self, old: Mapping[str, OldGate], new: Weights, data: GateData
    ) -> dict[str, float]:
        """Route synthetic samples of each old task between its own gate and the new one."""
        simulation = ForgettingSimulation(self.settings, self.score, partial(self._solve, data))
        return simulation.run({task: gate.weights for task, gate in old.items()}, new, data)

    def _solve(self, data: GateData, mask: Tensor) -> Weights:
        """Fit the means and the encoder to the samples that a mask selects."""
        means, covariance = moments(data.features, data.groups, mask)
        variances, directions = torch.linalg.eigh(covariance)
        variances = variances[-self.settings.rank :].clamp(min=0)
        lengths = (variances / (variances + self.settings.shrinkage)).sqrt()
        shifts = [(each.features - data.features[each.rows]).mean(0) for each in data.augmentations]
        return {
            "means": means,
            "shifts": torch.stack([torch.zeros(data.features.width), *shifts]),
            "encoder": (directions[:, -self.settings.rank :] * lengths).T,
            "samples": mask.sum(),
            "scale": torch.tensor(1.0),
        }

    def _log_residuals(self, gate: Weights, features: Tensor) -> Tensor:
        """Return [batch, parts]: the log squared reconstruction residual of each feature split."""
        means = (gate["shifts"][:, None] + gate["means"]).flatten(0, 1)
        projected = apply_metric(gate, means)
        nearest = ((means * projected).sum(1) - 2 * features @ projected.T).argmin(1)
        squares = (apply_metric(gate, features) - projected[nearest]).square()
        parts = squares.tensor_split(self.settings.feature_splits, 1)
        return (torch.stack([part.sum(1) for part in parts], 1) + EPSILON).log()


def _novelty(gate: Weights, log_residuals: Tensor) -> Tensor:
    """Sum the parts' z-scores, so that each counts equally however small its share of the error."""
    mean, deviation = gate["usual_misses"]
    total: Tensor = ((log_residuals - mean) / deviation).sum(1)
    return total
