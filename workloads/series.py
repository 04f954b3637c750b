"""Holds out parts of data in which neighbours in time are alike."""

from collections.abc import Sequence

import torch
from torch import Tensor

from workloads.base import FOLDS, VALIDATION_ONLY

GAP = 1.5
"""A step that is this many times the usual one breaks a series. Steps may be clock readings."""
MANY = 2 * FOLDS


def series_folds(lengths: Sequence[int], set_aside: Sequence[bool]) -> Tensor:
    """A fold for each item of these series, end to end.

    Many series are dealt out whole. Few are each cut into stretches, and the last one validates.
    """
    many = len(lengths) - sum(set_aside) >= MANY
    parts = []
    for number, (length, aside) in enumerate(zip(lengths, set_aside, strict=True)):
        if aside or many:
            parts.append(torch.full([length], VALIDATION_ONLY if aside else number % FOLDS))
        else:
            parts.append(torch.arange(length).flip(0) * FOLDS // length)
    return torch.cat(parts)
