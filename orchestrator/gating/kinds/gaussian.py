"""A gate for measurements in any units: a linear autoencoder whose code is the whitened input.

Regimes of one system differ in their variances as much as in their means, so the error is based on
a likelihood: Student's t, with as many degrees of freedom as features. For n features and a code z,
the error is  scale * (1 + |z|² / n),  where scale is the geometric mean of the principal standard
deviations. The likelihood is proportional to that error to the power of -n.

A feature that is NaN is absent. docs/store.md lists a gate's tensors.
"""

import math
from collections.abc import Mapping, Sequence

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
from orchestrator.gating.routes import Route, Score, softmax
from workloads.base import VALIDATION_ONLY, GateData, Weights, validation_mask
from workloads.discriminant import whitening
from workloads.errors import ExpertGateError

MAX_SAMPLES = 4096
SYNTHETIC_SAMPLES = 512
FLOAT32_PRECISION = 1e-6
MISMATCH_PENALTY = 20.0
"""Added to the log error, times the share of features that only the input or the gate has."""
MAX_LOG_ERROR = 60.0
THRESHOLD_MARGIN = 1.5
"""A factor on the novelty threshold: held-out parts of a time series resemble the training data."""


class GaussianGate(GateKind):
    """For up to a few hundred measurements. Only the likeliest task's expert runs."""

    def fit(self, data: GateData) -> FittedGate:
        """Estimate the mean and covariance, and set the novelty threshold by cross-validation."""
        rows = torch.arange(len(data.folds))
        if len(rows) > MAX_SAMPLES:
            order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
            rows = order[:MAX_SAMPLES]
        x, folds, rank = data.features[rows], data.folds[rows], self.settings.rank
        if (count := int((~x.isnan()).any(0).sum())) > rank:
            raise ExpertGateError(
                f"It has {count} features, and this store's Gaussian gates hold {rank}. "
                "Give fewer, or make a new store once the workload's gates have a higher `rank`."
            )
        trainable, distances, errors = folds != VALIDATION_ONLY, *torch.empty(2, len(rows))
        for fold in folds.unique():
            own = folds == fold
            gate = _solve(x[trainable & ~own], data.resolution, rank)
            distances[own], errors[own] = self._distances(gate, x[own]), self.score(gate, x[own])
        gate = _solve(x[trainable], data.resolution, rank)
        gate["threshold"] = THRESHOLD_MARGIN * distances.quantile(self.settings.known_quantile)
        gate["held_out"] = distances.sort().values
        return FittedGate(gate, float(errors[validation_mask(folds)].mean()))

    def pack(self, gate: Weights) -> GateStack:
        """Leave out the held-out distances, whose number differs from gate to gate."""
        return super().pack({name: w for name, w in gate.items() if name != "held_out"})

    def errors(self, packed: Weights, features: Tensor) -> Tensor:
        """Apply the formula above, with a penalty for features that do not match."""
        distances, mismatch = _compare(packed, features)
        logs = packed["log_spread"] + distances.log1p() + MISMATCH_PENALTY * mismatch
        return logs.clamp(max=MAX_LOG_ERROR).exp().cpu()

    def novelty(self, gate: Weights, features: Tensor) -> Novelty:
        """Compare each input's Mahalanobis distance with those of the held-out data."""
        return Novelty.of(self._distances(gate, features), gate["threshold"], gate.get("held_out"))

    def route(
        self, features: Tensor, scores: Sequence[Sequence[Score]], gates: GateLookup
    ) -> list[Route]:
        """Give each task its posterior probability under a uniform prior."""
        counts = (~features.isnan()).sum(1).tolist()
        return [
            Route(softmax({task: -count * math.log(error) for error, task in own}), (own[0].task,))
            for count, own in zip(counts, scores, strict=True)
        ]

    def estimate_overlap(
        self, old: Mapping[str, OldGate], new: Weights, data: GateData
    ) -> dict[str, Shares]:
        """Count the samples from each old gate's Gaussian that the new gate wins."""
        shares = {}
        for task, (gate, _) in old.items():
            samples = _sample(gate, data.features.width)
            is_lost = self.score(new, samples) <= self.score(gate, samples)
            shares[task] = Shares(float(is_lost.float().mean()))
        return shares

    def _distances(self, gate: Weights, features: Tensor) -> Tensor:
        return _compare(self.pack(gate).tensors, features)[0][:, 0]


def _compare(gates: Weights, features: Tensor) -> tuple[Tensor, Tensor]:
    """Return |z|² / n, and the share of features that only one side has. Each is [batch, gates]."""
    x = features.to(gates["mean"])
    used = gates["columns"] >= 0  # [gates, rank]
    residuals = x[:, gates["columns"]] - gates["mean"]  # [batch, gates, rank]
    common = used & ~residuals.isnan()
    codes = torch.einsum("bgr,grc->bgc", residuals.where(common, 0), gates["encoder"])
    either = used.sum(1) + (~x.isnan()).sum(1, keepdim=True) - common.sum(2)
    distances = codes.square().sum(2).nan_to_num(torch.inf) / used.sum(1)
    return distances, 1 - common.sum(2) / either


def _sample(gate: Weights, width: int) -> Tensor:
    """Draw [SYNTHETIC_SAMPLES, width] features from a gate's Gaussian."""
    count = int((gate["columns"] >= 0).sum())
    codes = torch.randn(SYNTHETIC_SAMPLES, count, generator=torch.Generator().manual_seed(0))
    residuals = torch.linalg.solve_triangular(
        gate["encoder"][:count, :count], codes, upper=True, left=False
    )
    samples = torch.full((SYNTHETIC_SAMPLES, max(width, 1 + int(gate["columns"].max()))), torch.nan)
    samples[:, gate["columns"][:count]] = gate["mean"][:count] + residuals
    return samples


def _solve(features: Tensor, resolution: float | Tensor, rank: int) -> Weights:
    """Fit a gate to the features that are present, padded to `rank` so that gates stack."""
    columns = (~features[0].isnan()).nonzero()[:, 0]
    x, padding = features[:, columns].double(), rank - len(columns)
    mean, least = x.mean(0), (torch.zeros(features.shape[1]) + resolution)[columns]
    floor = (FLOAT32_PRECISION * mean.abs().clamp(min=FLOAT32_PRECISION)).maximum(least)
    scale = x.std(0, correction=0).maximum(floor)
    standard = (x - mean) / scale
    # Shrinkage, since the smallest variances are underestimated when samples are few.
    ridge = (floor / scale).square() + 0.01 * len(columns) / len(x)
    encoder = whitening((standard.T @ standard / len(x) + ridge.diag()).float(), 1e-4)
    encoder = encoder / scale[:, None].float()
    return {
        "columns": F.pad(columns, (0, padding), value=-1),
        "mean": F.pad(mean.float(), (0, padding)),
        "encoder": F.pad(encoder, (0, padding, 0, padding)),
        "log_spread": -encoder.diagonal().log().mean(),
    }
