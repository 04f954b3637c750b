"""The default gate: a regularised linear autoencoder round the task's class means.

For a residual r = x - mean, the code is z = E r and the error is |r|² - |z|², at the mean that
makes it least. The rows of E are the principal directions of the training residuals, each scaled
by sqrt(s / (s + shrinkage)) for its variance s. That is the closed-form optimum of
|r - D z|² + shrinkage |z|², so a gate needs no gradient descent.

docs/store.md lists a gate's tensors.
"""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from orchestrator.gating.stack import GateStack
from workloads.base import VALIDATION_ONLY, GateData, Weights, validation_mask
from workloads.hardware import best_dtype
from workloads.moments import moments
from workloads.settings import GateSettings

TINY = 1e-6
ROUGH_RANK = 16
KNOWN_IN_OTHER_FORMS = 0.9
"""The least share of its held-out inputs that a gate recognises in each other form."""


class LinearGates(GateStack):
    """Many gates, scored together in three matrix products.

    With M = I - EᵀE, the error at an anchor a is xᵀMx - 2 xᵀMa + aᵀMa. An anchor is a group's mean
    plus a form's shift, so the pulls Ma are needed only for each of those, not for each pair.
    """

    @classmethod
    def one(cls, gate: Weights) -> Self:
        return cls(_terms(gate, gate["encoder"].half(), torch.float32))

    @classmethod
    def rough(cls, gate: Weights) -> Self:
        """Only its main directions, in the faster precision."""
        dtype = best_dtype(torch.device("cpu"))
        return cls(_terms(gate, gate["encoder"][-ROUGH_RANK:].to(dtype), dtype))

    def errors(self, features: Tensor) -> Tensor:
        terms = self._tensors
        x = features.to(terms["scales"]).T
        coarse = x.to(terms["mean_pulls"].dtype)
        encoders, owners = terms["encoders"], torch.repeat_interleave(terms["groups"])
        codes = (encoders.flatten(0, 1).to(coarse.dtype) @ coarse).unflatten(0, encoders.shape[:2])
        lost = x.square().sum(0) - codes.float().square().sum(1)  # [gates, batch]
        by_form = terms["offsets"][..., None] - (2 * (terms["form_pulls"] @ x))[owners]
        by_group = by_form.amin(1).sub_(terms["mean_pulls"] @ coarse, alpha=2)  # [groups, batch]
        nearest = torch.full_like(lost, torch.inf).scatter_reduce_(
            0, owners[:, None].expand_as(by_group), by_group, "amin"
        )
        return torch.clamp((lost + nearest).T * terms["scales"], min=TINY).cpu()

    @staticmethod
    def fit(data: GateData, settings: GateSettings) -> tuple[Weights, float]:
        fitted = data.folds != VALIDATION_ONLY
        held_out = torch.empty(len(fitted))
        misses = torch.empty(len(fitted), len(settings.joints) + 1)
        form_misses = [torch.empty(len(form.rows), misses.shape[1]) for form in data.forms]
        for fold in data.folds.unique():
            gate = solve(data, fitted & (data.folds != fold), settings)
            for rows, features in data.features.chunks(data.folds == fold):
                held_out[rows] = LinearGates.one(gate).errors(features)[:, 0]
                misses[rows] = _log_misses(gate, features, settings.joints)
            for form, found in zip(data.forms, form_misses, strict=True):
                unseen = data.folds[form.rows] == fold
                found[unseen] = _log_misses(gate, form.features[unseen], settings.joints)

        gate = solve(data, fitted, settings)
        stack = LinearGates.one(gate)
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


def solve(data: GateData, mask: Tensor, settings: GateSettings) -> Weights:
    """The gate of the samples that a mask selects, without what `fit` measures on folds."""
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


def _terms(gate: Weights, encoder: Tensor, dtype: torch.dtype) -> Weights:
    """The centre goes with the forms, so that the groups' pulls are small enough to round."""
    rounded, centre = {"encoder": encoder.float()}, gate["means"].mean(0)
    means, forms = gate["means"] - centre, gate["shifts"] + centre
    mean_pulls, form_pulls = leftover(rounded, means), leftover(rounded, forms)
    own = (means * mean_pulls).sum(1, keepdim=True) + (forms * form_pulls).sum(1)
    return {
        "encoders": encoder[None].clone(),  # [gates, rank, width]
        "scales": gate["scale"][None].clone(),  # [gates]
        "groups": torch.tensor([len(means)]),  # [gates]
        "form_pulls": form_pulls[None],  # [gates, forms, width]
        "mean_pulls": mean_pulls.to(dtype),  # [groups, width]
        "offsets": own + 2 * means @ form_pulls.T,  # [groups, forms]
    }


def leftover(gate: Weights, rows: Tensor) -> Tensor:
    """(I - EᵀE) r for each row r: what the autoencoder does not reconstruct."""
    return rows - rows @ gate["encoder"].T @ gate["encoder"]


def _log_misses(gate: Weights, features: Tensor, joints: Sequence[int]) -> Tensor:
    """[batch, parts]: the log of the squared distance from each part to its reconstruction."""
    means = anchors(gate)
    pulls = leftover(gate, means)
    nearest = ((means * pulls).sum(1) - 2 * features @ pulls.T).argmin(1)
    misses = (leftover(gate, features) - pulls[nearest]).square()
    totals = torch.stack([part.sum(1) for part in misses.tensor_split(tuple(joints), 1)], 1)
    return (totals + TINY).log()


def _standardise(gate: Weights, misses: Tensor) -> Tensor:
    mean, deviation = gate["usual_misses"]
    total: Tensor = ((misses - mean) / deviation).sum(1)
    return total
