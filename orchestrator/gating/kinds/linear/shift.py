"""Tells whether a group of novel inputs is a new class of a task, a new style of it, or neither.

The measure is the group's distance from the task's nearest class, over the usual distance between
neighbouring classes. It is taken apart in the content features and in the style features.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from orchestrator.gating.kinds.linear.novelty import signals
from orchestrator.gating.kinds.linear.statistics import EPSILON
from orchestrator.schemas import Shift
from workloads.base import Weights

MAX_CLASS_GAP = 2.0
"""A new class is within this many usual distances, in style."""
MAX_CONTENT_CHANGE = 3.0
"""For a new style: of its distance in content, times the z-score of that content's error."""


def classify_shift(gate: Weights, features: Tensor, splits: Sequence[int]) -> Shift:
    """Classify a group of [rows, width] features. Style is the last split, if there are several."""
    parts = zip(
        gate["means"].tensor_split(splits, 1), features.tensor_split(splits, 1), strict=True
    )
    gaps = [_relative_gap(means, own) for means, own in parts]
    if gaps[-1] <= MAX_CLASS_GAP:
        return "new_class"
    mean, deviation = gate["usual_misses"][:, 0]
    content_z = (signals(gate, features, splits)[:, 0].mean() - mean) / deviation
    return "new_style" if splits and gaps[0] * content_z <= MAX_CONTENT_CHANGE else "new_task"


def _relative_gap(means: Tensor, features: Tensor) -> float:
    between = torch.cdist(means, means).square().fill_diagonal_(torch.inf).amin(1).median()
    noise = features.var(0).sum() / len(features)
    nearest = (means - features.mean(0)).square().sum(1).min() - noise
    return float(nearest / between.clamp(min=EPSILON))
