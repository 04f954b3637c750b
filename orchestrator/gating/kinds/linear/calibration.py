"""Sets a linear gate's scale and novelty threshold, from cross-validation.

A gate keeps the novelty signals of its held-out samples, so that an extension can add its own and
set the threshold for old and new inputs together.
"""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from orchestrator.gating.kinds.linear.novelty import novelty_scores
from orchestrator.gating.kinds.linear.statistics import EPSILON, training_error
from workloads.base import Weights
from workloads.settings import GateSettings

AUGMENTED_KNOWN_QUANTILE = 0.9
"""The least share of held-out inputs that must pass as known under each augmentation."""
MAX_SAMPLES = 1024
"""The most held-out samples whose signals are kept, from the first data or from one extension."""


class HeldOut(NamedTuple):
    """What cross-validation measured."""

    error: float
    """The mean reconstruction error, unscaled."""
    signals: Tensor
    """[samples, signals]"""
    augmented: Tensor
    """[augmentations, few, signals]"""
    parts: Tensor
    """[samples]: 0 for the first data, and N for the N-th extension."""

    @classmethod
    def of(cls, error: float, signals: Tensor, augmented: Tensor) -> Self:
        """Keep a bounded number of the samples of one part."""
        signals = signals[:: math.ceil(len(signals) / MAX_SAMPLES)]
        return cls(error, signals, augmented, torch.zeros(len(signals), dtype=torch.int32))

    def after(self, old: Weights, new: Weights, share: float, shrinkage: float) -> Self:
        """Put the old gate's samples before these, which are this share of the new gate's.

        The old samples cannot be scored again. More data lowers the held-out error by about as much
        as it raises the training error, so theirs falls by that, but not below the new samples'.
        """
        before = float(old["usual_error"] / old["scale"])
        gain = training_error(new, shrinkage) - training_error(old, shrinkage)
        error = before - max(0, min(gain, before - self.error))
        shift = torch.full((self.signals.shape[1],), math.log(error / before))
        shift[-1] = 0  # that signal is not a log error
        return type(self)(
            error + share * (self.error - error),
            torch.cat([old["held_out"] + shift, self.signals]),
            torch.cat([old["held_out_augmented"] + shift, self.augmented], 1),
            torch.cat([old["held_out_parts"], self.parts + old["held_out_parts"].max() + 1]),
        )


def calibrate(held_out: HeldOut, training: float, settings: GateSettings) -> Weights:
    """Return a gate's calibration tensors, given its mean error on its training samples."""
    # With few samples, the training error is too low and the held-out error about as much too
    # high. Their midpoint estimates the error with ample data. Scaling every gate to that stops
    # a large task from winning inputs just by being large.
    usual, signals = torch.tensor((training + held_out.error) / 2), held_out.signals
    gate = {
        "usual_error": usual,
        "scale": usual / held_out.error,
        "usual_misses": torch.stack([signals.mean(0), signals.std(0) + EPSILON]),
        "held_out": signals,
        "held_out_augmented": held_out.augmented,
        "held_out_parts": held_out.parts,
    }
    if settings.novelty_weights:
        gate["novelty_weights"] = torch.tensor(settings.novelty_weights)
    scores, known_quantile = novelty_scores(gate, signals), settings.known_quantile
    limits = [scores.quantile(known_quantile)]
    limits += [
        novelty_scores(gate, own).quantile(AUGMENTED_KNOWN_QUANTILE) for own in held_out.augmented
    ]
    # A small part in a style of its own could otherwise be just the share that is rejected.
    for part in (scores[held_out.parts == number] for number in held_out.parts.unique()):
        expected = (1 - known_quantile) * len(part)
        if (part > limits[0]).sum() > 1 + expected + 3 * math.sqrt(expected):
            limits.append(part.quantile(known_quantile))
    return gate | {"threshold": torch.stack(limits).max()}
