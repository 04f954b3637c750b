"""Scores how unlike its own data an input is for a linear gate.

An input is novel if its domain is, and so the gate reconstructs it badly, or if its class is, and
so it lies amid the class means rather than out towards one of them.
"""

from collections.abc import Sequence
from statistics import NormalDist

import torch
import torch.nn.functional as F
from torch import Tensor

from orchestrator.gating.kinds.linear.format1 import is_format_1
from orchestrator.gating.kinds.linear.statistics import EPSILON, apply_metric
from workloads.base import Weights


def signals(gate: Weights, features: Tensor, splits: Sequence[int]) -> Tensor:
    """Return [batch, splits + 1] measures of novelty, at the nearest class mean and shift.

    They are the log squared residual in each split, then the negated highest class projection.
    """
    means = (gate["shifts"][:, None] + gate["means"]).flatten(0, 1)
    projected = apply_metric(gate, means)
    nearest = ((means * projected).sum(1) - 2 * features @ projected.T).argmin(1)
    squares = (apply_metric(gate, features) - projected[nearest]).square()
    residuals = [(part.sum(1) + EPSILON).log() for part in squares.tensor_split(splits, 1)]
    unshifted = features - gate["shifts"][nearest // len(gate["means"])]
    return torch.stack([*residuals, -projections(gate, unshifted).amax(1)], 1)


def projections(gate: Weights, features: Tensor) -> Tensor:
    """Return [batch, classes] coordinates: 1 at a class's mean, and 0 amid all the classes."""
    return F.linear(features, gate["projections.weight"], gate["projections.bias"])


def novelty_scores(gate: Weights, measured: Tensor) -> Tensor:
    """Return the length of the positive z-scores of `signals`, so that any one can stand out."""
    mean, deviation = gate["usual_misses"]
    scores: Tensor = (measured[:, : len(mean)] - mean) / deviation
    if is_format_1(gate):  # it has no class term, and adds the others
        return scores.sum(1)
    return scores.relu().square().sum(1).sqrt()


def held_out_scores(gate: Weights, known_quantile: float) -> Tensor:
    """Return the sorted novelty scores of the gate's held-out samples.

    Format 1 kept none. Its score is a sum of z-scores, so a normal distribution stands in for them.
    """
    if not is_format_1(gate):
        return novelty_scores(gate, gate["held_out"]).sort().values
    spread = gate["threshold"] / NormalDist().inv_cdf(min(known_quantile, 1 - EPSILON))
    scores: Tensor = spread * torch.special.ndtri(torch.linspace(0.0005, 0.9995, 1000))
    return scores
