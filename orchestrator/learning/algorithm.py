"""Algorithm 1 of Aljundi, Chakravarty and Tuytelaars, "Expert Gate" (CVPR 2017)."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from orchestrator.gating import forgetting, gaussian, sigmoid
from orchestrator.gating.gate import KINDS
from orchestrator.gating.routing import Gates, relatedness
from orchestrator.learning.consent import Confirm, check_forgetting, decline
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

Train = Callable[[Path, Sequence[Plan], Progress], AbstractContextManager[tuple[Plan, Trained]]]
"""Runs the workload's training on a cache folder, by the best of the plans.

The result is to be committed inside the block. If that fails, it need not be trained again.
"""


@dataclass(frozen=True)
class Learner:
    store: Store
    workload: Workload
    gates: Gates
    train: Train
    progress: Progress = silent
    mapper: Mapper | None = None
    """By default, features are extracted in this process."""
    confirm: Confirm = decline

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
            options.check(set(old.tasks))
            related = self._relatedness(old, samples, own_error, options.parent)
            relatives = dict(islice(related.items(), RELATIVES))
            parent = options.parent or next(iter(related), None)
            threshold = settings.lwf_threshold
            close = parent is not None and (threshold is None or related[parent] > threshold)
            method: Transfer = "lwf" if close else "finetune"
            plans = self._plans(old, parent, method, options)

            begin(progress, "checking what older tasks would lose")
            takes_from = self._takes_from(name, map(old.task, relatives), gate, samples)

            with self.train(folder, plans, progress) as (plan, trained):
                # Another command may have added tasks while this one trained.
                latest = self.store.snapshot().without(name).tasks.values()
                added = [task for task in latest if task != old.tasks.get(task.name)]
                takes_from |= self._takes_from(name, added, gate, samples)

                data_facts = {"samples": survey.samples, "fingerprint": survey.fingerprint}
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
                    details=data_facts | trained.expert.details,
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
        self, name: str, old: Iterable[Task], gate: Weights, data: GateData
    ) -> dict[str, float]:
        """The shares of these tasks' inputs that the gate would take. It asks if any is large."""
        settings, tasks = self.store.manifest.gates, {task.name: task for task in old}
        gates = {key: load_weights(self.store, task.gate) for key, task in tasks.items()}
        if settings.kind == "linear":
            shares = forgetting.shares_taken(gates, gate, data, settings)
        elif settings.kind == "gaussian":
            shares = {key: gaussian.share_taken(own, gate) for key, own in gates.items()}
        else:
            sizes = {
                key: task.details.get("samples", len(data.folds)) for key, task in tasks.items()
            }
            shares = {key: sigmoid.share_taken(gates[key], sizes[key], gate, data) for key in gates}
        notable = {key: round(share, 2) for key, share in shares.items() if share >= NOTABLE_SHARE}
        check_forgetting(name, notable, self.confirm)
        return notable
