"""What linear gates can tell about look-alike tasks from the statistics that they hold."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from orchestrator.gating.linear import TINY, spread
from workloads.base import Weights
from workloads.moments import whitening

NEIGHBOURS = 10
CLOSENESS_POWER = 3
"""How fast a gate's say in a pooled covariance falls as its error grows."""
RIDGE = 0.07
"""Added to every variance of a pooled covariance."""
GROUP_NOISE = 0.1
"""The share of the spread between groups that is added too, since inputs stray towards others."""
AMPLE_SAMPLES = 300
"""A gate with this many has its full say in a pooled covariance."""
ERROR_WEIGHT = 0.3
"""What a gate's log error counts for between close rivals, beside the likeness."""
WHOLE_TASK_WEIGHT = 0.005
"""Of a squared distance to a task's centre, beside a cosine with its nearest group."""
TWIN_GAP = 0.25
"""Two tasks are twins if a change of form leaves less than this share of the gap between them."""


class Portrait(NamedTuple):
    """One task, as a shared metric sees it."""

    directions: Tensor
    """[anchors, width] unit vectors."""
    centres: Tensor
    """[forms, width]: the mean of its groups' means, in each form that its inputs may take."""
    apart: float
    """The share of its gap from the first task that the luck of their groups does not explain."""


class SharedMetric:
    """One measure of likeness for a few neighbouring tasks.

    Each gate judges by its own covariance, whose noise is what decides between close rivals. Pooled
    over the neighbours, the covariance is better estimated and the same for all of them.
    """

    def __init__(self, gates: Sequence[Weights], errors: Sequence[float], shrinkage: float) -> None:
        """The gates come nearest first, each with its error on the first one's means."""
        closeness = (errors[:2][-1] / torch.tensor(errors)).clamp(max=1) ** CLOSENESS_POWER
        says = closeness * torch.stack([gate["samples"] for gate in gates]).clamp(max=AMPLE_SAMPLES)
        says /= says.sum()
        centres = torch.stack([gate["means"].mean(0) for gate in gates])
        within, offsets = [], []
        for gate, centre, say in zip(gates, centres, says, strict=True):
            within.append(spread(gate, shrinkage) * say.sqrt())
            offsets.append((gate["means"] - centre) * (say / len(gate["means"])).sqrt())
        between = torch.cat(offsets)
        rows = torch.cat([*within, between * math.sqrt(GROUP_NOISE)])
        self._whitening = whitening(rows.T @ rows, RIDGE)
        self._centre = says @ centres
        self._originals = (centres - self._centre) @ self._whitening
        parts, sizes, axes = torch.linalg.svd(between @ self._whitening, full_matrices=False)
        discounts = sizes / (1 + sizes.square()).sqrt()
        self._group_axes = axes * discounts[:, None]
        self._groups = [len(gate["means"]) for gate in gates]
        self._novelty = _novelty((parts * discounts).square().sum(1), self._groups)

    def portrait(self, gate: Weights) -> Portrait:
        """A form that makes the task a neighbour's twin is left to that neighbour."""
        rows = torch.cat([gate["means"] - self._centre, gate["shifts"]]) @ self._whitening
        means, shifts = rows.tensor_split([len(gate["means"])])
        centres = means.mean(0) + shifts
        gaps = self._gaps(centres, self._originals)
        own = (gaps >= TWIN_GAP * gaps[0]).all(1)
        own[0] = True  # whatever rounding makes of a gap of nothing
        directions = F.normalize((shifts[own, None] + means).flatten(0, 1), dim=1)
        luck = self._novelty * (1 / len(means) + 1 / self._groups[0])
        apart = max(0, 1 - luck / max(float(gaps[0, 0]), TINY))
        return Portrait(directions, centres[own], apart)

    def likeness(self, features: Tensor, tasks: Sequence[Portrait]) -> Tensor:
        """[batch, tasks]: how like each task's nearest group an input is, and like the whole.

        The first task is the one that the metric was made round.
        """
        white = (features - self._centre) @ self._whitening
        unit = F.normalize(white, dim=1)
        to_group = torch.stack([(unit @ task.directions.T).amax(1) for task in tasks], 1)
        gaps = self._gaps(white, torch.cat([task.centres for task in tasks]))
        by_task = gaps.split([len(task.centres) for task in tasks], 1)
        to_whole = torch.stack([forms.amin(1) for forms in by_task], 1)
        weights = WHOLE_TASK_WEIGHT * torch.tensor([task.apart for task in tasks])
        return to_group - weights * (to_whole - to_whole[:, :1])

    def _gaps(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Squared distances, with the ways in which groups differ counted as noise.

        What is left is what all of a task's groups share, such as a camera. That tells apart tasks
        that show the same things.
        """
        gaps = rows[:, None] - columns
        distances: Tensor = gaps.square().sum(2) - (gaps @ self._group_axes.T).square().sum(2)
        return distances


def _novelty(leverages: Tensor, groups: Sequence[int]) -> float:
    """The usual gap of a group from its task's centre, in a metric that was made without it.

    Tasks that draw n groups each from one source have centres about 2 / n of this apart. By the
    Sherman-Morrison formula, leaving out a row of weight w turns its leverage h into h / (1 - w h).
    """
    counts = torch.tensor(groups).repeat_interleave(torch.tensor(groups))
    uncentred = leverages * counts / (counts - 1).clamp(min=1)
    weight = 1 + GROUP_NOISE  # the whitening holds a share of each row too
    return float((uncentred / (1 - weight * uncentred).clamp(min=TINY)).sum())
