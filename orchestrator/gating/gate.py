"""A task's gate: a regularised linear autoencoder round the task's class means.

For a residual r = x - mean, the code is z = E r and the error is |r|² - |z|², at the mean that
makes it least. The rows of E are the principal directions of the training residuals, each scaled
by sqrt(s / (s + shrinkage)) for its variance s. That is the closed-form optimum of
|r - D z|² + shrinkage |z|², so a gate needs no gradient descent.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from workloads.base import VALIDATION_ONLY, GateData
from workloads.settings import GateSettings


@dataclass(frozen=True)
class Gate:
    means: Tensor
    """[groups, width]"""
    encoder: Tensor
    """[rank, width]; rows beyond what the data spans are zero."""
    threshold: Tensor
    """A scalar: the greatest error at which the gate recognises an input."""


def fit_gate(data: GateData, settings: GateSettings) -> tuple[Gate, Tensor]:
    """The gate, and each sample's error on a gate that never saw it.

    A gate flatters its own training data, so only such held-out errors can be compared with those
    of new inputs or of other gates.
    """
    fitted = data.folds != VALIDATION_ONLY
    held_out = torch.empty(len(data.folds))
    for fold in data.folds.unique():
        stack = GateStack([_solve(data, fitted & (data.folds != fold), settings)])
        for rows, features in data.features.chunks(data.folds == fold):
            held_out[rows] = stack.errors(features)[:, 0]
    threshold = held_out.quantile(settings.known_quantile, interpolation="higher")
    return replace(_solve(data, fitted, settings), threshold=threshold), held_out


def _solve(data: GateData, mask: Tensor, settings: GateSettings) -> Gate:
    counts = data.groups[mask].bincount()
    width = data.features[torch.tensor([0])].shape[1]
    means = torch.zeros(len(counts), width)
    for rows, features in data.features.chunks(mask):
        means.index_add_(0, data.groups[rows], features / counts[data.groups[rows], None])
    covariance = torch.zeros(width, width)
    for rows, features in data.features.chunks(mask):
        residuals = features - means[data.groups[rows]]
        covariance.addmm_(residuals.T, residuals, alpha=1 / int(counts.sum()))

    variances, directions = torch.linalg.eigh(covariance.double())
    variances = variances[-settings.rank :].clamp(min=0)
    encoder = (
        directions[:, -settings.rank :] * (variances / (variances + settings.shrinkage)).sqrt()
    )
    return Gate(means[counts > 0], encoder.T.float(), torch.tensor(torch.inf))


class GateStack:
    """Many gates, scored together in two matrix products."""

    def __init__(self, gates: Sequence[Gate], device: torch.device | None = None) -> None:
        # With M = I - EᵀE, the error at mean m is xᵀMx - 2 xᵀMm + mᵀMm.
        pulls = [gate.means - gate.means @ gate.encoder.T @ gate.encoder for gate in gates]
        offsets = [(gate.means * pull).sum(1) for gate, pull in zip(gates, pulls, strict=True)]
        sizes = torch.tensor([len(gate.means) for gate in gates])
        self._encoders = torch.stack([gate.encoder for gate in gates]).to(
            device
        )  # [gates, rank, width]
        self._pulls = torch.cat(pulls).to(device)  # [means, width]
        self._offsets = torch.cat(offsets).to(device)  # [means]
        self._owners = torch.repeat_interleave(sizes).to(device)  # [means]

    def errors(self, features: Tensor) -> Tensor:
        """[batch, width] features to [batch, gates] squared reconstruction errors."""
        x = features.to(self._pulls)
        codes = (x @ self._encoders.flatten(0, 1).T).view(len(x), *self._encoders.shape[:2])
        lost = x.square().sum(1, keepdim=True) - codes.square().sum(2)
        per_mean = torch.addmm(self._offsets, x, self._pulls.T, alpha=-2)
        nearest = torch.full_like(lost, torch.inf).scatter_reduce_(
            1, self._owners.expand_as(per_mean), per_mean, "amin"
        )
        return (lost + nearest).clamp(min=0).cpu()
