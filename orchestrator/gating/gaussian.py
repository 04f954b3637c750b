"""A gate for measurements in any units: a linear autoencoder whose code is the whitened input.

Regimes of one system differ in their spread as much as in their means, so the error is a
likelihood, under Student's t with as many degrees of freedom as features. For n features and a code
z, it is  spread * (1 + |z|² / n),  where spread is the geometric mean of the principal deviations.
The likelihood is that to the power of -n.

A feature that is NaN is absent. docs/store.md lists a gate's tensors.
"""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from orchestrator.gating.stack import GateStack
from workloads.base import VALIDATION_ONLY, GateData, Weights, validation_mask
from workloads.errors import ExpertGateError
from workloads.moments import whitening
from workloads.settings import GateSettings

MOST_SAMPLES = 4096
DRAWS = 512
PRECISION = 1e-6
"""Relative to its size, a float32 value is no surer than this."""
MISMATCH = 20.0
"""Added to the log of the error, if the input and the gate have no feature in common."""
MAX_LOG_ERROR = 60.0
LEEWAY = 1.5
"""A factor on the threshold, since held-out stretches of a log are so like the rest."""


class GaussianGates(GateStack):
    @classmethod
    def one(cls, gate: Weights) -> Self:
        return cls({name: weight[None] for name, weight in gate.items()})

    def errors(self, features: Tensor) -> Tensor:
        distances, mismatch = self._compare(features)
        logs = self._tensors["log_spread"] + distances.log1p() + MISMATCH * mismatch
        return logs.clamp(max=MAX_LOG_ERROR).exp().cpu()

    def distances(self, features: Tensor) -> Tensor:
        """[batch, gates]: |z|² / n."""
        return self._compare(features)[0].cpu()

    def _compare(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Also gives the share of features that only one of the two has."""
        gates, x = self._tensors, features.to(self._tensors["mean"])
        used = gates["columns"] >= 0  # [gates, rank]
        residuals = x[:, gates["columns"]] - gates["mean"]  # [batch, gates, rank]
        common = used & ~residuals.isnan()
        codes = torch.einsum("bgr,grc->bgc", residuals.where(common, 0), gates["encoder"])
        either = used.sum(1) + (~x.isnan()).sum(1, keepdim=True) - common.sum(2)
        distances = codes.square().sum(2).nan_to_num(torch.inf) / used.sum(1)
        return distances, 1 - common.sum(2) / either

    @staticmethod
    def fit(data: GateData, settings: GateSettings) -> tuple[Weights, float]:
        rows = torch.arange(len(data.folds))
        if len(rows) > MOST_SAMPLES:
            order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
            rows = order[:MOST_SAMPLES]
        x, folds = data.features[rows], data.folds[rows]
        if (count := int((~x.isnan()).any(0).sum())) > settings.rank:
            raise ExpertGateError(
                f"It has {count} features, and this store's Gaussian gates hold {settings.rank}. "
                "Give fewer, or make a new store once the workload's gates have a higher `rank`."
            )
        fitted, distances, errors = folds != VALIDATION_ONLY, *torch.empty(2, len(rows))
        for fold in folds.unique():
            own = folds == fold
            stack = GaussianGates.one(_solve(x[fitted & ~own], data.resolution, settings.rank))
            distances[own], errors[own] = stack.distances(x[own])[:, 0], stack.errors(x[own])[:, 0]
        gate = _solve(x[fitted], data.resolution, settings.rank)
        gate["threshold"] = LEEWAY * distances.quantile(settings.known_quantile)
        return gate, float(errors[validation_mask(folds)].mean())


def share_taken(old: Weights, new: Weights) -> float:
    """How many draws from an old gate's Gaussian the new gate would win."""
    count = int((old["columns"] >= 0).sum())
    codes = torch.randn(DRAWS, count, generator=torch.Generator().manual_seed(0))
    residuals = torch.linalg.solve_triangular(
        old["encoder"][:count, :count], codes, upper=True, left=False
    )
    draws = torch.full((DRAWS, 1 + int(max(old["columns"].max(), new["columns"].max()))), torch.nan)
    draws[:, old["columns"][:count]] = old["mean"][:count] + residuals
    own, theirs = (GaussianGates.one(gate).errors(draws) for gate in (old, new))
    return float((theirs <= own).float().mean())


def _solve(features: Tensor, resolution: float | Tensor, rank: int) -> Weights:
    columns = (~features[0].isnan()).nonzero()[:, 0]
    x, spare = features[:, columns].double(), rank - len(columns)
    mean, least = x.mean(0), (torch.zeros(features.shape[1]) + resolution)[columns]
    floor = (PRECISION * mean.abs().clamp(min=PRECISION)).maximum(least)
    scale = x.std(0, correction=0).maximum(floor)
    standard = (x - mean) / scale
    # Few samples leave some directions thinner than they are.
    ridge = (floor / scale).square() + 0.01 * len(columns) / len(x)
    encoder = whitening((standard.T @ standard / len(x) + ridge.diag()).float(), 1e-4)
    encoder = encoder / scale[:, None].float()
    return {
        "columns": F.pad(columns, (0, spare), value=-1),
        "mean": F.pad(mean.float(), (0, spare)),
        "encoder": F.pad(encoder, (0, spare, 0, spare)),
        "log_spread": -encoder.diagonal().log().mean(),
    }
