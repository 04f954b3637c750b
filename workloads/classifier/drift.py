"""Moves the class means of samples that are gone, when the adapter under them changes."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from workloads.class_statistics import ClassStatistics

DRIFT_SAMPLES = 1024
"""The most samples that the features' drift is fitted to."""
DRIFT_RIDGE = 0.002
"""Of that regression, for each feature."""


def drift_rows(samples: int) -> Tensor:
    """Choose the samples to fit the drift to."""
    return torch.randperm(samples, generator=torch.Generator().manual_seed(0))[:DRIFT_SAMPLES]


def fit_drift(before: Tensor, after: Tensor) -> Callable[[ClassStatistics], ClassStatistics]:
    """Return a function that moves class means as these [samples, width] features have moved.

    It is a ridge regression of the change, solved in the dual, so it shrinks towards a plain shift.
    """
    origin, change = before.mean(0), after - before
    centred, shift = before - origin, change.mean(0)
    ridge = DRIFT_RIDGE * before.numel() * torch.eye(len(before))
    dual = torch.linalg.solve(centred @ centred.T + ridge, change - shift)
    return lambda old: replace(
        old, means=old.means + shift + (old.means - origin) @ centred.T @ dual
    )
