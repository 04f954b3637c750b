"""What linear gates can tell about look-alike tasks from the statistics that they hold."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from orchestrator.gating.linear import LinearGates, spread
from workloads.base import Weights
from workloads.moments import whitening

NEIGHBOURS = 10
CLOSENESS_POWER = 3
"""How fast a gate's say in a pooled covariance falls as its error grows."""
RIDGE = 0.1
"""Added to every variance of a pooled covariance."""
AMPLE_SAMPLES = 300
"""A gate with this many has its full say in a pooled covariance, and is fully believed."""
WHOLE_TASK_WEIGHT = 0.0025
"""Of a squared distance to a task's centre, beside a cosine with its nearest group."""
TWIN_GAP = 0.25
"""Two tasks are twins if a change of form leaves less than this share of the gap between them."""

DRAWS = 512
UNMODELLED_ERROR = 0.25
"""The share of a gate's usual error that lies outside its code, where no draw can go."""
SHARPNESS = 8.0
"""How fast the chance of losing an input falls with the log of the ratio of errors."""


class Portrait(NamedTuple):
    """One task, as a shared metric sees it."""

    directions: Tensor
    """[anchors, width] unit vectors."""
    centres: Tensor
    """[forms, width]: the mean of its groups' means, in each form that its inputs may take."""
    samples: int


class SharedMetric:
    """One measure of likeness for a few neighbouring tasks.

    Each gate judges by its own covariance, whose noise is what decides between close rivals. Pooled
    over the neighbours, the covariance is better estimated and the same for all of them.
    """

    def __init__(self, gates: Sequence[Weights], errors: Sequence[float], shrinkage: float) -> None:
        """The gates come nearest first, each with its error on the first one's means."""
        closeness = (errors[1] / torch.tensor(errors)).clamp(max=1) ** CLOSENESS_POWER
        says = closeness * torch.stack([gate["samples"] for gate in gates]).clamp(max=AMPLE_SAMPLES)
        says /= says.sum()
        centres = torch.stack([gate["means"].mean(0) for gate in gates])
        within, between = [], []
        for gate, say in zip(gates, says, strict=True):
            means = gate["means"]
            within.append(spread(gate, shrinkage) * say.sqrt())
            between.append((means - means.mean(0)) * (say / len(means)).sqrt())
        rows = torch.cat(within)
        self._whitening = whitening(rows.T @ rows, RIDGE)
        self._centre = says @ centres
        self._originals = self.whiten(centres)
        _, sizes, axes = torch.linalg.svd(torch.cat(between) @ self._whitening, full_matrices=False)
        self._group_axes = axes * (sizes / (1 + sizes.square()).sqrt())[:, None]

    def whiten(self, features: Tensor) -> Tensor:
        return (features - self._centre) @ self._whitening

    def portrait(self, gate: Weights) -> Portrait:
        """A form that makes the task a neighbour's twin is left to that neighbour."""
        rows = torch.cat([gate["means"] - self._centre, gate["shifts"]]) @ self._whitening
        means, shifts = rows.tensor_split([len(gate["means"])])
        centres = means.mean(0) + shifts
        gaps = self._gaps(centres, self._originals)
        own = (gaps >= TWIN_GAP * gaps[0]).all(1)
        own[0] = True  # whatever rounding makes of a gap of nothing
        directions = F.normalize((shifts[own, None] + means).flatten(0, 1), dim=1)
        return Portrait(directions, centres[own], int(gate["samples"]))

    def likeness(self, white: Tensor, task: Portrait) -> Tensor:
        """[batch]: how like the task's nearest group each whitened input is, and like the whole."""
        to_group = (F.normalize(white, dim=1) @ task.directions.T).amax(1)
        return to_group - WHOLE_TASK_WEIGHT * self._gaps(white, task.centres).amin(1)

    def _gaps(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Squared distances, with the ways in which groups differ counted as noise.

        What is left is what all of a task's groups share, such as a camera. That tells apart tasks
        that show the same things.
        """
        gaps = rows[:, None] - columns
        distances: Tensor = gaps.square().sum(2) - (gaps @ self._group_axes.T).square().sum(2)
        return distances


def doubt(rivals: Iterable[Portrait]) -> float:
    """A factor on the temperature. Means of few samples are off, and so near an input by chance."""
    fewest = min(rival.samples for rival in rivals)
    return math.cbrt(max(1, AMPLE_SAMPLES / fewest))


def share_taken(old: Weights, new: Weights, shrinkage: float) -> float:
    """About how many of an old task's inputs a new gate will reconstruct better than their own.

    The inputs are gone, so stand-ins are drawn from the old gate's means and covariance.
    """
    directions = spread(old, shrinkage)
    noise = torch.randn(DRAWS, len(directions), generator=torch.Generator().manual_seed(0))
    draws = old["means"][torch.arange(DRAWS) % len(old["means"])] + noise @ directions
    ratios = LinearGates.one(new).errors(draws) / old["usual_error"] + UNMODELLED_ERROR
    return float((-SHARPNESS * ratios.log()).sigmoid().mean())
