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
from orchestrator.gating.kinds.linear.statistics import EPSILON
from workloads.base import Weights


def centres(gate: Weights, encoder: Tensor) -> Weights:
    """Precompute the code and the error of each class mean under each shift, for `signals`."""
    shifted = (gate["shifts"][:, None] + gate["means"]).flatten(0, 1)
    codes = shifted @ encoder.T
    return {
        "centre_codes": codes,
        "centre_squares": shifted.square().sum(1) - codes.square().sum(1),
    }


def signals(gate: Weights, features: Tensor, splits: Sequence[int]) -> Tensor:
    """Return [batch, splits + 1] measures of novelty, at the nearest class mean and shift.

    They are the log squared residual in each split, then the negated highest class projection.
    """
    means, shifts, encoder = gate["means"], gate["shifts"], gate["encoder"]
    codes = features @ encoder.T
    products = ((features @ shifts.T)[..., None] + (features @ means.T)[:, None]).flatten(1)
    nearest = (gate["centre_squares"] - 2 * (products - codes @ gate["centre_codes"].T)).argmin(1)
    unshifted = features - shifts[nearest // len(means)]
    reconstructed = (codes - gate["centre_codes"][nearest]) @ encoder
    squares = (unshifted - means[nearest % len(means)] - reconstructed).square()
    residuals = [(part.sum(1) + EPSILON).log() for part in squares.tensor_split(splits, 1)]
    return torch.stack([*residuals, -projections(gate, unshifted).amax(1)], 1)


def projections(gate: Weights, features: Tensor) -> Tensor:
    """Return [batch, classes] coordinates: 1 at a class's mean, and 0 amid all the classes."""
    return F.linear(features, gate["projections.weight"], gate["projections.bias"])


def novelty_scores(gate: Weights, measured: Tensor) -> Tensor:
    """Return the length of the positive z-scores of `signals`, so that any one can stand out.

    Where no one signal is reliable, a gate has weights to sum them by.
    """
    mean, deviation = gate["usual_misses"]
    scores: Tensor = (measured[:, : len(mean)] - mean) / deviation
    if is_format_1(gate):  # it has no class term, and adds the others
        return scores.sum(1)
    if "novelty_weights" in gate:
        return scores @ gate["novelty_weights"]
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
