"""Cross-validation folds for time series, where a random split would leak between neighbours."""

from collections.abc import Sequence

import torch
from torch import Tensor

from workloads.base import FOLDS, VALIDATION_ONLY

GAP_FACTOR = 1.5
"""A step longer than this many median steps is a gap. The slack allows for clock jitter."""
MIN_SERIES_TO_GROUP = 2 * FOLDS
"""With at least this many series, each one goes whole into a fold."""


def series_folds(lengths: Sequence[int], validation_only: Sequence[bool]) -> Tensor:
    """Return [sum(lengths)] folds for the items of these series, concatenated.

    Many series are assigned whole, round-robin (group k-fold). Otherwise each is cut into
    contiguous blocks, and its last block is fold 0. `validation_only` marks the user's own
    validation series.
    """
    grouped = len(lengths) - sum(validation_only) >= MIN_SERIES_TO_GROUP
    parts = []
    for number, (length, is_validation) in enumerate(zip(lengths, validation_only, strict=True)):
        if is_validation or grouped:
            parts.append(torch.full([length], VALIDATION_ONLY if is_validation else number % FOLDS))
        else:
            parts.append(torch.arange(length).flip(0) * FOLDS // length)
    return torch.cat(parts)
