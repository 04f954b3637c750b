"""The gradient descent that every workload's lessons share."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import nn

from orchestrator.progress import Progress, begin
from workloads.base import Fit, Lesson
from workloads.errors import ExpertGateError

WARM_UP = 0.2
WEIGHT_DECAY = 0.05
MAX_GRADIENT_NORM = 1.0


def one_cycle(step: int, steps: int) -> float:
    """The share of the peak rate: a linear rise, then half a cosine."""
    position = (step + 0.5) / steps
    if position < WARM_UP:
        return position / WARM_UP
    return (1 + math.cos(math.pi * (position - WARM_UP) / (1 - WARM_UP))) / 2


class Loop:
    """A `Trainer`: AdamW over one cycle, keeping the epoch that validates best."""

    def __init__(
        self,
        progress: Progress,
        on_epoch: Callable[[float], None] = lambda _: None,
    ) -> None:
        self._progress = progress
        self._on_epoch = on_epoch

    def fit(self, lesson: Lesson) -> Fit:
        objective = lesson.objective
        steps = lesson.epochs * lesson.steps_per_epoch
        optimizer = torch.optim.AdamW(
            lesson.parameter_groups(), weight_decay=WEIGHT_DECAY, fused=True
        )
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: one_cycle(step, steps))
        advance = begin(self._progress, lesson.title, steps)
        best, best_state = None, {}
        record, record_epoch = lesson.validate(), -1

        for epoch in range(lesson.epochs):
            losses: dict[str, float] = defaultdict(float)
            for batch in lesson.batches(epoch):
                terms = objective(batch)
                optimizer.zero_grad()
                torch.stack(list(terms.values())).sum().backward()
                nn.utils.clip_grad_norm_(objective.parameters(), MAX_GRADIENT_NORM)
                optimizer.step()
                schedule.step()
                for name, term in terms.items():
                    losses[name] += term.item() / lesson.steps_per_epoch
                advance(1)
            if not math.isfinite(sum(losses.values())):
                break
            self._on_epoch(score := lesson.validate())
            if best is None or score > best.score:
                best, best_state = Fit(score, dict(losses)), copy.deepcopy(objective.state_dict())
            if score > record:
                record, record_epoch = score, epoch
            if epoch - record_epoch >= lesson.patience:
                break

        if best is None:
            raise ExpertGateError("Training diverged in its first epoch. Try a smaller --depth.")
        objective.load_state_dict(best_state)
        return best
