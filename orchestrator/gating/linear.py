"""The default gate: a regularised linear autoencoder round the task's class means.

For a residual r = x - mean, the code is z = E r and the error is |r|² - |z|², at the mean that
makes it least. The rows of E are the principal directions of the training residuals, each scaled
by sqrt(s / (s + shrinkage)) for its variance s. That is the closed-form optimum of
|r - D z|² + shrinkage |z|², so a gate needs no gradient descent.

docs/store.md lists a gate's tensors.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from workloads.base import VALIDATION_ONLY, GateData, Weights, validation_mask
from workloads.moments import moments
from workloads.settings import GateSettings

TINY = 1e-6
KNOWN_IN_OTHER_FORMS = 0.9
"""The least share of its held-out inputs that a gate recognises in each other form."""


class LinearGates:
    """Many gates, scored together in two matrix products."""

    def __init__(self, gates: Sequence[Weights], device: torch.device | None = None) -> None:
        means, encoders = list(map(anchors, gates)), [gate["encoder"] for gate in gates]
        # With M = I - EᵀE, the error at mean m is xᵀMx - 2 xᵀMm + mᵀMm.
        pulls = torch.cat(list(map(_leftover, gates, means)))
        self._encoders = torch.stack(encoders).to(device)  # [gates, rank, width]
        self._scales = torch.stack([gate["scale"] for gate in gates]).to(device)  # [gates]
        self._pulls = pulls.to(device)  # [means, width]
        self._offsets = (torch.cat(means) * pulls).sum(1).to(device)  # [means]
        self._owners = torch.repeat_interleave(torch.tensor(list(map(len, means)))).to(device)

    def errors(self, features: Tensor) -> Tensor:
        x = features.to(self._pulls)
        codes = (x @ self._encoders.flatten(0, 1).T).view(len(x), *self._encoders.shape[:2])
        lost = x.square().sum(1, keepdim=True) - codes.square().sum(2)
        per_mean = torch.addmm(self._offsets, x, self._pulls.T, alpha=-2)
        nearest = torch.full_like(lost, torch.inf).scatter_reduce_(
            1, self._owners.expand_as(per_mean), per_mean, "amin"
        )
        return ((lost + nearest) * self._scales).clamp(min=TINY).cpu()

    @staticmethod
    def fit(data: GateData, settings: GateSettings) -> tuple[Weights, float]:
        fitted = data.folds != VALIDATION_ONLY
        held_out = torch.empty(len(fitted))
        misses = torch.empty(len(fitted), len(settings.joints) + 1)
        form_misses = [torch.empty(len(form.rows), misses.shape[1]) for form in data.forms]
        for fold in data.folds.unique():
            gate = _solve(data, fitted & (data.folds != fold), settings)
            for rows, features in data.features.chunks(data.folds == fold):
                held_out[rows] = LinearGates([gate]).errors(features)[:, 0]
                misses[rows] = _log_misses(gate, features, settings.joints)
            for form, found in zip(data.forms, form_misses, strict=True):
                unseen = data.folds[form.rows] == fold
                found[unseen] = _log_misses(gate, form.features[unseen], settings.joints)

        gate = _solve(data, fitted, settings)
        stack = LinearGates([gate])
        seen = torch.cat([stack.errors(features) for _, features in data.features.chunks(fitted)])
        # With few samples, a gate's errors are too low on those and about as much too high on
        # fresh ones. Scaled to the midpoint, they are what ample data would give, so a large
        # task's gate does not win just for being large.
        gate["usual_error"] = (seen.mean() + held_out.mean()) / 2
        gate["scale"] = gate["usual_error"] / held_out.mean()
        gate["usual_misses"] = torch.stack([misses.mean(0), misses.std(0) + TINY])
        limits = [_standardise(gate, found).quantile(KNOWN_IN_OTHER_FORMS) for found in form_misses]
        limits.append(_standardise(gate, misses).quantile(settings.known_quantile))
        gate["threshold"] = torch.stack(limits).max()
        return gate, float(gate["scale"] * held_out[validation_mask(data.folds)].mean())


def recognises(gate: Weights, features: Tensor, joints: Sequence[int]) -> Tensor:
    """Whether each input is reconstructed about as well as the task's own held-out data.

    Each part of the features has an equal say, however small its share of the whole error.
    """
    return _standardise(gate, _log_misses(gate, features, joints)) <= gate["threshold"]


def anchors(gate: Weights) -> Tensor:
    """[forms * groups, width]: each group's mean, in each form. The original form comes first."""
    return (gate["shifts"][:, None] + gate["means"]).flatten(0, 1)


def spread(gate: Weights, shrinkage: float) -> Tensor:
    """[rank, width] rows D such that DᵀD is the covariance that the gate was fitted to."""
    encoder = gate["encoder"]
    return encoder * (shrinkage / (1 - encoder.square().sum(1, keepdim=True))).sqrt()


def _solve(data: GateData, mask: Tensor, settings: GateSettings) -> Weights:
    means, covariance = moments(data.features, data.groups, mask)
    variances, directions = torch.linalg.eigh(covariance)
    variances = variances[-settings.rank :].clamp(min=0)
    lengths = (variances / (variances + settings.shrinkage)).sqrt()
    shifts = [(form.features - data.features[form.rows]).mean(0) for form in data.forms]
    return {
        "means": means,
        "shifts": torch.stack([torch.zeros(data.features.width), *shifts]),
        "encoder": (directions[:, -settings.rank :] * lengths).T,
        "samples": mask.sum(),
        "scale": torch.tensor(1.0),
    }


def _leftover(gate: Weights, rows: Tensor) -> Tensor:
    """(I - EᵀE) r for each row r: what the autoencoder does not reconstruct."""
    return rows - rows @ gate["encoder"].T @ gate["encoder"]


def _log_misses(gate: Weights, features: Tensor, joints: Sequence[int]) -> Tensor:
    """[batch, parts]: the log of the squared distance from each part to its reconstruction."""
    means = anchors(gate)
    pulls = _leftover(gate, means)
    nearest = ((means * pulls).sum(1) - 2 * features @ pulls.T).argmin(1)
    misses = (_leftover(gate, features) - pulls[nearest]).square()
    totals = torch.stack([part.sum(1) for part in misses.tensor_split(tuple(joints), 1)], 1)
    return (totals + TINY).log()


def _standardise(gate: Weights, misses: Tensor) -> Tensor:
    mean, deviation = gate["usual_misses"]
    total: Tensor = ((misses - mean) / deviation).sum(1)
    return total
