"""The gradient descent that every workload's lessons share."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import OneCycleLR

from orchestrator.learning.checkpoints import Checkpoint
from orchestrator.progress import Progress, begin
from workloads.base import Fit, Lesson, Weights
from workloads.errors import ExpertGateError

T = TypeVar("T")

WARM_UP = 0.2
WEIGHT_DECAY = 0.05
MAX_GRADIENT_NORM = 1.0


@dataclass
class _Course:
    """How far one lesson has got."""

    title: str
    record: float
    """The best score so far, counting the one at the start."""
    record_epoch: int = 0
    epoch: int = 0
    over: bool = False
    score: float = -math.inf
    losses: dict[str, float] = field(default_factory=dict)
    best: Weights = field(default_factory=dict)
    latest: dict[str, Any] = field(default_factory=dict)
    """The weights and the optimiser's state, until it is over."""


class Loop:
    """A `Trainer`: AdamW over one cycle, keeping the epoch that validates best.

    In a process group it is data-parallel. Given a checkpoint, it takes up where that left off.
    """

    def __init__(
        self,
        progress: Progress,
        on_epoch: Callable[[float], None] = lambda _: None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self._progress, self._on_epoch = progress, on_epoch
        grouped = dist.is_initialized()
        self._rank, self._workers = (dist.get_rank(), dist.get_world_size()) if grouped else (0, 1)
        self._checkpoint = checkpoint if self._rank == 0 else None
        saved = self.agree(self._checkpoint and self._checkpoint.load()) or []
        self._saved = {course["title"]: _Course(**course) for course in saved}
        self._courses: list[_Course] = []

    def agree(self, choice: T) -> T:
        box = [choice]
        if self._workers > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def fit(self, lesson: Lesson) -> Fit:
        course = self._saved.pop(lesson.title, None)
        course = course or _Course(lesson.title, self.agree(lesson.validate()))
        self._courses.append(course)
        for losses in self._epochs(lesson, course):
            course.epoch += 1
            if not math.isfinite(sum(losses.values())):
                break
            self._on_epoch(score := self.agree(lesson.validate()))
            if score > course.score:
                course.score, course.losses = score, losses
                course.best = copy.deepcopy(lesson.objective.state_dict())
            if score > course.record:
                course.record, course.record_epoch = score, course.epoch
            if course.epoch - course.record_epoch >= lesson.patience:
                break
            if self._checkpoint:
                self._checkpoint.offer(list(map(vars, self._courses)))
        course.over, course.latest = True, {}

        if not course.best:
            raise ExpertGateError(
                "Training diverged in its first epoch. Check the data, or lower --depth."
            )
        lesson.objective.load_state_dict(course.best)
        return Fit(course.score, course.losses)

    def _epochs(self, lesson: Lesson, course: _Course) -> Iterator[dict[str, float]]:
        """Each loss term's mean, after each epoch that is left."""
        if course.over:
            return
        objective, length = lesson.objective, lesson.steps_per_epoch
        first, steps = course.epoch * length, lesson.epochs * length
        groups = lesson.parameter_groups()
        peak_rates = [group["lr"] for group in groups]
        optimizer = torch.optim.AdamW(groups, weight_decay=WEIGHT_DECAY, fused=True)
        if course.latest:
            objective.load_state_dict(course.latest["weights"])
            optimizer.load_state_dict(course.latest["optimizer"])
        schedule = OneCycleLR(
            optimizer,
            peak_rates,
            total_steps=steps,
            pct_start=WARM_UP,
            cycle_momentum=False,
            last_epoch=first - 1,
        )
        model = objective
        if self._workers > 1:  # some backbones keep layers that only their classifier would use
            model = DistributedDataParallel(objective, find_unused_parameters=True)
        resumed = f", resumed after epoch {course.epoch}" if course.epoch else ""
        advance = begin(self._progress, lesson.title + resumed, steps - first)

        for epoch in range(course.epoch, lesson.epochs):
            losses: dict[str, float] = defaultdict(float)
            for batch in lesson.batches(epoch, self._rank, self._workers):
                terms = model(batch)
                optimizer.zero_grad()
                torch.stack(list(terms.values())).sum().backward()
                nn.utils.clip_grad_norm_(objective.parameters(), MAX_GRADIENT_NORM)
                optimizer.step()
                schedule.step()
                for name, term in terms.items():
                    losses[name] += term.item() / length
                advance(1)
            course.latest = {"weights": objective.state_dict(), "optimizer": optimizer.state_dict()}
            yield self.agree(dict(losses))
