"""Algorithm 1 of Aljundi, Chakravarty and Tuytelaars, "Expert Gate" (CVPR 2017)."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from orchestrator.gating import gaussian, rivalry
from orchestrator.gating.gate import KINDS
from orchestrator.gating.routing import Gates, relatedness
from orchestrator.learning.options import LearnOptions
from orchestrator.learning.plans import alternatives, explain
from orchestrator.progress import Progress, Step, begin, silent
from orchestrator.scratch import scratch_folder
from orchestrator.store.records import Snapshot, Task
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_expert, load_weights, serialise
from workloads.base import (
    Data,
    GateData,
    Mapper,
    Plan,
    Survey,
    Trained,
    Weights,
    Workload,
    validation_mask,
)
from workloads.batching import in_process
from workloads.settings import Transfer

RELATIVES = 20
"""How many of a task's relatives the store records."""
MOST_SAMPLES = 2048
"""That relatedness is measured on."""
NOTABLE_SHARE = 0.05

Train = Callable[[Path, Sequence[Plan], Progress], tuple[Plan, Trained]]
"""Runs the workload's training on a cache folder, by the best of the plans."""


@dataclass(frozen=True)
class Learner:
    store: Store
    workload: Workload
    gates: Gates
    train: Train
    progress: Progress = silent
    mapper: Mapper | None = None
    """By default, features are extracted in this process."""

    def learn(
        self,
        name: str,
        data: Data,
        options: LearnOptions,
        survey: Survey,
        replacing: Task | None = None,
    ) -> Task:
        """Of the old tasks, this reads only their gates and one expert."""
        settings = self.store.manifest.gates

        def progress(step: Step) -> None:
            self.progress(step._replace(activity=f"{name}: {step.activity}"))

        with scratch_folder() as folder:
            advance = begin(progress, "extracting features", survey.samples)
            samples = self.workload.cache(
                data, folder, advance, self.mapper or in_process(self.workload)
            )

            begin(progress, "fitting the gate")
            gate, own_error = KINDS[settings.kind].fit(samples, settings)

            # The old tasks are read all at once, since `gc` may take any of them during training.
            old = self.store.snapshot().without(name)
            related = self._relatedness(old, samples, own_error, options.parent)
            relatives = dict(islice(related.items(), RELATIVES))
            takes_from = self._takes_from(old, relatives, gate)
            parent = options.parent or next(iter(related), None)
            threshold = settings.lwf_threshold
            close = parent is not None and (threshold is None or related[parent] > threshold)
            method: Transfer = "lwf" if close else "finetune"

            plans = self._plans(old, parent, method, options)
            plan, trained = self.train(folder, plans, progress)

        task = Task(
            name=name,
            gate=self.store.put(serialise(gate)),
            expert=self.store.put(serialise(trained.expert.weights)),
            relatives=relatives,
            takes_from=takes_from,
            parent=parent if trained.inherited else None,
            transfer=trained.transfer,
            reason=explain(related, parent, options, threshold, plans, plan, trained),
            notes=[*survey.notes, *samples.notes],
            losses=trained.losses,
            details=trained.expert.details,
        )
        self.store.commit(task, replacing)
        return task

    def _relatedness(
        self, old: Snapshot, samples: GateData, own_error: float, parent: str | None
    ) -> dict[str, float]:
        """Score the new task's validation data on the old gates. The most related comes first."""
        if not old.tasks:
            return {}
        rows = validation_mask(samples.folds).nonzero()[:, 0]
        rows = rows[:: math.ceil(len(rows) / MOST_SAMPLES)]
        totals = self.gates.total_errors(old.version, samples.features[rows], parent)
        ranked = sorted((total, task) for task, total in totals.items() if task in old.tasks)
        return {task: relatedness(own_error, total / len(rows)) for total, task in ranked}

    def _plans(
        self, old: Snapshot, parent: str | None, method: Transfer, options: LearnOptions
    ) -> list[Plan]:
        seed = load_expert(self.store, old.task(parent)) if parent else None
        default = Plan(
            parent=seed,
            transfer=method if options.transfer == "auto" else options.transfer,
            insist=options.parent is not None or options.transfer == "lwf",
            depth=options.depth,
            options=options.options,
        )
        return [default, *alternatives(default, self.workload.choices(seed), options)]

    def _takes_from(
        self, old: Snapshot, relatives: Iterable[str], gate: Weights
    ) -> dict[str, float]:
        settings = self.store.manifest.gates
        if settings.kind == "sigmoid":
            return {}
        linear = partial(rivalry.share_taken, shrinkage=settings.shrinkage)
        taken = linear if settings.kind == "linear" else gaussian.share_taken
        shares = {
            task: taken(load_weights(self.store, old.task(task).gate), gate) for task in relatives
        }
        return {task: round(share, 2) for task, share in shares.items() if share >= NOTABLE_SHARE}
