"""Algorithm 1 of Aljundi, Chakravarty and Tuytelaars, "Expert Gate" (CVPR 2017)."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field
from torch import Tensor

from orchestrator.gating.gate import fit_gate
from orchestrator.gating.routing import Gates, relatedness
from orchestrator.learning.scratch import scratch_folder
from orchestrator.progress import Progress, Step, begin, silent
from orchestrator.store.records import Snapshot, Task
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_expert, serialise
from workloads.base import GateData, Plan, Trained, Workload, validation_mask
from workloads.errors import ExpertGateError
from workloads.settings import Settings, Transfer

Train = Callable[[Path, Plan, Progress], Trained]
"""Runs the workload's training on a cache folder."""


class LearnOptions(Settings):
    depth: int | None = Field(None, ge=0)
    """Blocks that the expert owns; by default, chosen on validation data."""
    parent: str | None = None
    """The task to start from; by default, the most related."""
    transfer: Literal["auto", "lwf", "finetune"] = "auto"
    """By default, LwF above the store's relatedness threshold and fine-tuning below it."""

    def check(self, tasks: set[str]) -> None:
        if self.parent is not None and self.parent not in tasks:
            raise ExpertGateError(
                f"The store has no task named {self.parent!r} to be the parent. "
                "`expertgate tasks` lists those that it has."
            )
        if self.transfer == "lwf" and not tasks:
            raise ExpertGateError(
                "LwF needs a parent, and the store has no tasks yet. Leave out --transfer."
            )


@dataclass(frozen=True)
class Learner:
    store: Store
    workload: Workload
    gates: Gates
    train: Train
    progress: Progress = silent

    def learn(self, name: str, data: Any, options: LearnOptions, size: int | None = None) -> Task:
        """Of the old tasks, this reads only their gates and one expert."""
        old = self.store.snapshot()
        settings = self.store.manifest.gates

        def progress(step: Step) -> None:
            self.progress(step._replace(activity=f"{name}: {step.activity}"))

        with scratch_folder() as folder:
            samples = self.workload.cache(
                data, folder, begin(progress, "extracting features", size)
            )

            begin(progress, "fitting the gate")
            gate, own_errors = fit_gate(samples, settings)

            scores = self._relatedness(old, samples, own_errors)
            related = max(sorted(scores), key=scores.__getitem__, default=None)
            parent = options.parent or related
            transfer: Transfer = "finetune"
            if options.transfer != "auto":
                transfer = options.transfer
            elif parent and scores[parent] > settings.lwf_threshold:
                transfer = "lwf"

            seed = load_expert(self.store, old.task(parent)) if parent else None
            insist = options.parent is not None or options.transfer == "lwf"
            trained = self.train(folder, Plan(seed, transfer, insist, options.depth), progress)

        task = Task(
            name=name,
            gate=self.store.put(serialise(vars(gate))),
            expert=self.store.put(serialise(trained.expert.weights)),
            related=related,
            relatedness=scores[related] if related else None,
            parent=parent if trained.inherited else None,
            transfer=trained.transfer,
            reason=_explain(scores, parent, options, settings.lwf_threshold, trained),
            losses=trained.losses,
            details=trained.expert.details,
        )
        self.store.commit(task)
        return task

    def _relatedness(self, old: Snapshot, samples: GateData, own: Tensor) -> dict[str, float]:
        """Score the new task's validation data on every old gate."""
        if not old.tasks:
            return {}
        validation = validation_mask(samples.folds)
        totals = dict.fromkeys(old.tasks, 0.0)
        for _, features in samples.features.chunks(validation):
            for task, total in self.gates.total_errors(old.version, features).items():
                totals[task] += total
        own_error, count = float(own[validation].mean()), int(validation.sum())
        return {task: relatedness(own_error, total / count) for task, total in totals.items()}


def _explain(
    scores: dict[str, float],
    parent: str | None,
    options: LearnOptions,
    threshold: float,
    trained: Trained,
) -> str:
    if parent is None:
        return f"It is the first task. {trained.reason}"
    role = "The parent asked for" if options.parent else "The most related task"
    why = f"{role} is {parent}, with relatedness {scores[parent]:.2f}"
    if trained.inherited and options.transfer != "auto":
        why += "; the method is the one asked for"
    elif trained.inherited:
        side = "above" if scores[parent] > threshold else "not above"
        why += f", which is {side} the threshold of {threshold:g} for LwF"
    return f"{why}. {trained.reason}"
