"""Algorithm 1 of Aljundi, Chakravarty and Tuytelaars, "Expert Gate" (CVPR 2017)."""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from orchestrator.context import Context
from orchestrator.data.scratch import scratch_folder
from orchestrator.gating.kinds import gate_kind
from orchestrator.gating.kinds.base import FittedGate, OldGate
from orchestrator.learning.backends import Backend
from orchestrator.learning.confirmation import Confirm, check_forgetting
from orchestrator.learning.options import LearnOptions
from orchestrator.learning.plans import explain, make_plans
from orchestrator.progress import Progress, begin
from orchestrator.store.records import Snapshot, Task
from orchestrator.store.tensors import load_expert, load_weights, serialise
from workloads.base import Data, GateData, Survey, Trained, validation_mask
from workloads.settings import Transfer

log = logging.getLogger(__name__)

RELATIVES = 20
"""The number of most related tasks that the store records, and that forgetting is checked for."""
MAX_VALIDATION_SAMPLES = 2048
MIN_RELATEDNESS = -999.0
"""The formula has no floor, and below this its digits mean nothing."""
NOTABLE_SHARE = 0.05
"""A smaller estimate of forgetting is not recorded."""


class NewTask(NamedTuple):
    """A task to learn, whose data has been surveyed."""

    name: str
    data: Data
    survey: Survey
    replacing: Task | None = None


class _Expert(NamedTuple):
    trained: Trained
    parent: str | None
    reason: str


def relatedness(own_error: float, other_error: float) -> float:
    """Rel(k, a) = 1 - (Er_a - Er_k) / Er_k, from mean errors on the validation data of task k."""
    return max(MIN_RELATEDNESS, 1 - (other_error - own_error) / own_error)


class Learner:
    """Learns one task. Of the old tasks, it reads only their gates and one expert."""

    def __init__(
        self,
        task: NewTask,
        options: LearnOptions,
        context: Context,
        backend: Backend,
        confirm: Confirm,
    ) -> None:
        self._task, self._options, self._backend, self._confirm = task, options, backend, confirm
        self._store, self._workload = context.store, context.workload
        self._progress: Progress = lambda step: context.progress(
            step._replace(activity=f"{task.name}: {step.activity}")
        )
        self._kind = gate_kind(self._store.manifest.gates)

    def learn(self) -> Task:
        """Run Algorithm 1, and commit the new gate and expert to the store."""
        with scratch_folder() as cache:
            data = self._extract_features(cache)
            gate = self._train_autoencoder(data)

            old = self._other_tasks()
            related = self._measure_relatedness(old, data, gate)
            takes_from = self._confirm_forgetting(map(old.task, _nearest(related)), data, gate)

            parent = self._options.parent or max(related, key=related.__getitem__, default=None)
            method: Transfer = "lwf" if self._is_closely_related(parent, related) else "finetune"
            with self._train_expert(cache, old, parent, method, related) as expert:
                return self._commit(old, data, gate, expert, related, takes_from)

    def _extract_features(self, cache: Path) -> GateData:
        advance = begin(self._progress, "extracting features", self._task.survey.samples)
        data = self._workload.cache(self._task.data, cache, advance, self._backend.mapper)
        log.info("Cached %d samples of %d features", len(data.folds), data.features.width)
        return data

    def _train_autoencoder(self, data: GateData) -> FittedGate:
        begin(self._progress, "fitting the gate")
        gate = self._kind.fit(data)
        log.info("Fitted the gate, with a validation error of %.4g", gate.validation_error)
        return gate

    def _other_tasks(self) -> Snapshot:
        return self._store.snapshot().without(self._task.name)

    def _measure_relatedness(
        self, old: Snapshot, data: GateData, gate: FittedGate
    ) -> dict[str, float]:
        """Score the validation data on the old gates. Returns the most related tasks first."""
        self._options.check(set(old.tasks))
        if not old.tasks:
            return {}
        rows = validation_mask(data.folds).nonzero()[:, 0]
        features = data.features[rows[:: math.ceil(len(rows) / MAX_VALIDATION_SAMPLES)]]
        totals = self._backend.gates.total_errors(old.version, features, self._options.parent)
        related = {
            task: relatedness(gate.validation_error, total / len(features))
            for total, task in sorted((totals[task], task) for task in totals.keys() & old.tasks)
        }
        log.info("Relatedness to the old tasks: %s", _nearest(related))
        return related

    def _is_closely_related(self, parent: str | None, related: dict[str, float]) -> bool:
        threshold = self._kind.settings.lwf_threshold
        return parent is not None and (threshold is None or related[parent] > threshold)

    @contextmanager
    def _train_expert(
        self,
        cache: Path,
        old: Snapshot,
        parent: str | None,
        method: Transfer,
        related: dict[str, float],
    ) -> Iterator[_Expert]:
        """Train by this parent and method, unless the user's options or validation overrule them.

        If the block fails, the backend keeps the expert for the next try.
        """
        saved = load_expert(self._store, old.task(parent)) if parent else None
        plans = make_plans(saved, method, self._workload.choices(saved), self._options)
        with self._backend.train(cache, plans, self._progress) as (plan, trained):
            threshold = self._kind.settings.lwf_threshold
            reason = explain(related, parent, self._options, threshold, plans, plan, trained)
            log.info("Trained the expert. %s", reason)
            yield _Expert(trained, parent if trained.inherited else None, reason)

    def _commit(
        self,
        old: Snapshot,
        data: GateData,
        gate: FittedGate,
        expert: _Expert,
        related: dict[str, float],
        takes_from: dict[str, float],
    ) -> Task:
        name, _, survey, replacing = self._task
        # Another command may have added tasks while this one trained.
        latest = self._other_tasks().tasks.values()
        if added := [task for task in latest if task != old.tasks.get(task.name)]:
            takes_from = takes_from | self._confirm_forgetting(added, data, gate)

        saved = expert.trained.expert
        task = Task(
            name=name,
            gate=self._store.put(serialise(gate.weights)),
            expert=self._store.put(serialise(saved.weights)),
            relatives=_nearest(related),
            takes_from=takes_from,
            parent=expert.parent,
            transfer=expert.trained.transfer,
            reason=expert.reason,
            notes=[*survey.notes, *data.notes],
            losses=expert.trained.losses,
            details={"samples": survey.samples, "fingerprint": survey.fingerprint} | saved.details,
        )
        self._store.commit(task, replacing)
        return task

    def _confirm_forgetting(
        self, tasks: Iterable[Task], data: GateData, gate: FittedGate
    ) -> dict[str, float]:
        """Estimate the share of each task's inputs that the gate takes, and ask if any is large."""
        begin(self._progress, "checking what older tasks would lose")
        old = {
            task.name: OldGate(load_weights(self._store, task.gate), task.details.get("samples"))
            for task in tasks
        }
        shares = self._kind.estimate_forgetting(old, gate.weights, data)
        if shares:
            log.info("Estimated shares of old tasks' inputs that it takes: %s", shares)
        notable = {
            task: round(share, 2) for task, share in shares.items() if share >= NOTABLE_SHARE
        }
        check_forgetting(self._task.name, notable, self._confirm)
        return notable


def _nearest(related: dict[str, float]) -> dict[str, float]:
    return dict(islice(related.items(), RELATIVES))
