"""The training loop that every workload shares."""

import copy
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import OneCycleLR

from orchestrator.learning.checkpoints import Checkpoint
from orchestrator.progress import Progress, begin
from workloads.base import FitResult, Splittable, TrainingSpec, Weights
from workloads.errors import ExpertGateError
from workloads.hardware import CPU
from workloads.parallel import map_passes

log = logging.getLogger(__name__)

WARM_UP = 0.2
WEIGHT_DECAY = 0.05
MAX_GRADIENT_NORM = 1.0


@dataclass
class _RunState:
    """The state of one TrainingSpec, as a checkpoint keeps it."""

    title: str
    early_stop_score: float
    """The best score so far, including the one before training, and the epoch that reached it."""
    early_stop_epoch: int = 0
    steps_per_epoch: int = 0
    epoch: int = 0
    finished: bool = False
    best_score: float = -math.inf
    """The best score after any epoch, with that epoch's losses and weights below."""
    losses: dict[str, float] = field(default_factory=dict)
    best_weights: Weights = field(default_factory=dict)
    latest: dict[str, Any] = field(default_factory=dict)
    """The weights and the optimiser's state, until it is over."""


class TrainingLoop:
    """A `Trainer`: AdamW on a one-cycle schedule, keeping the epoch that validates best.

    In a process group it is data-parallel. Given a checkpoint, it resumes from it.
    """

    def __init__(
        self,
        progress: Progress,
        on_epoch: Callable[[float], None] | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self._progress, self._on_epoch = progress, on_epoch
        grouped = dist.is_initialized()
        self._rank, self.workers = (dist.get_rank(), dist.get_world_size()) if grouped else (0, 1)
        self._checkpoint = checkpoint if self._rank == 0 else None
        saved = self.broadcast(self._checkpoint and self._checkpoint.load()) or []
        self._saved = {run["title"]: _RunState(**run) for run in saved}
        self._runs: list[_RunState] = []

    def broadcast[T](self, value: T) -> T:
        """Return rank 0's value in every worker."""
        values = [value]
        if self.workers > 1:
            dist.broadcast_object_list(values)
        return values[0]

    def fit(self, spec: TrainingSpec) -> FitResult:
        """Train the spec's objective, and leave it with the weights of its best epoch."""
        # Every worker validates on all the samples, so that is left out where nothing reads it.
        is_watched = spec.patience is not None or self._on_epoch is not None

        def validate() -> float:
            return self.broadcast(spec.validate()) if is_watched else 0

        run = self._saved.pop(spec.title, None)
        if not run or run.steps_per_epoch != spec.steps_per_epoch:  # another batch has other rates
            run = _RunState(spec.title, validate(), steps_per_epoch=spec.steps_per_epoch)
        self._runs.append(run)
        for losses in self._epochs(spec, run):
            run.epoch += 1
            if not math.isfinite(sum(losses.values())):
                break
            score = validate()
            log.info("%s, epoch %d: losses %s", spec.title, run.epoch, losses)
            if self._on_epoch:
                self._on_epoch(score)
            if score > run.best_score or spec.patience is None:
                run.best_score, run.losses = score, losses
                run.best_weights = copy.deepcopy(spec.objective.state_dict())
            if score > run.early_stop_score:
                run.early_stop_score, run.early_stop_epoch = score, run.epoch
            if spec.patience is not None and run.epoch - run.early_stop_epoch >= spec.patience:
                break
            if self._checkpoint:
                self._checkpoint.save_if_due(list(map(vars, self._runs)))
        run.finished, run.latest = True, {}

        if not run.best_weights:
            raise ExpertGateError(
                "Training diverged in its first epoch. Check the data for extreme values.",
                "training_failed",
            )
        spec.objective.load_state_dict(run.best_weights)
        score = run.best_score if is_watched else self.broadcast(spec.validate())
        log.info("%s: score %.4f", spec.title, score)
        return FitResult(score, run.losses)

    def _epochs(self, spec: TrainingSpec, run: _RunState) -> Iterator[dict[str, float]]:
        """Run the remaining epochs, and yield each loss term's mean after each."""
        if run.finished:
            return
        objective, length = spec.objective, spec.steps_per_epoch
        first, steps = run.epoch * length, spec.epochs * length
        groups = spec.parameter_groups()
        peak_rates = [group["lr"] for group in groups]
        optimizer = torch.optim.AdamW(groups, weight_decay=WEIGHT_DECAY, fused=True)
        if run.latest:
            objective.load_state_dict(run.latest["weights"])
            optimizer.load_state_dict(run.latest["optimizer"])
        schedule = OneCycleLR(
            optimizer,
            peak_rates,
            total_steps=steps,
            pct_start=WARM_UP,
            cycle_momentum=False,
            last_epoch=first - 1,
        )
        model = objective
        if self.workers > 1:  # some backbones keep layers that only their classifier would use
            model = DistributedDataParallel(objective, find_unused_parameters=True)
        split = spec.split if self.workers == 1 and isinstance(spec, Splittable) else None
        resumed = f", resumed after epoch {run.epoch}" if run.epoch else ""
        advance = begin(self._progress, spec.title + resumed, steps - first)

        for epoch in range(run.epoch, spec.epochs):
            totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))
            for batch in spec.batches(epoch, self._rank, self.workers):
                optimizer.zero_grad()
                terms = _backward(model, split(batch) if split else [(batch, 1)])
                nn.utils.clip_grad_norm_(objective.parameters(), MAX_GRADIENT_NORM)
                optimizer.step()
                schedule.step()
                for name, term in terms.items():
                    totals[name] = totals[name] + term  # reading it would stall a GPU
                advance(1)
            run.latest = {"weights": objective.state_dict(), "optimizer": optimizer.state_dict()}
            yield self.broadcast({name: float(total) / length for name, total in totals.items()})


def _backward(model: nn.Module, parts: list[tuple[Any, float]]) -> dict[str, Tensor]:
    """Add up the gradients of a batch's parts, each with its share, and return the loss terms."""

    def run(part: tuple[Any, float]) -> dict[str, Tensor]:
        batch, share = part
        terms = {name: share * term for name, term in model(batch).items()}
        torch.stack(list(terms.values())).sum().backward()
        return terms

    results = map_passes(run, parts, CPU)
    return {name: torch.stack([own[name].detach() for own in results]).sum() for name in results[0]}
