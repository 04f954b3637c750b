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
from orchestrator.learning.families import FamilyBuilder, Relatives, explain_family, find_relatives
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


class _Overlap(NamedTuple):
    forgetting: float
    """The share of an old task's inputs that the new gate is estimated to take."""
    confusion: float
    """The probability that routing gives the old task, on the new one's inputs."""


def relatedness(own_error: float, other_error: float) -> float:
    """Rel(k, a) = 1 - (Er_a - Er_k) / Er_k, from mean errors on the validation data of task k."""
    return max(MIN_RELATEDNESS, 1 - (other_error - own_error) / own_error)


class Learner:
    """Learns one task. Of the old tasks, it reads only their gates, one expert and one family."""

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
        families = self._workload.families if options.depth != 0 else None
        self._builder = families and FamilyBuilder(self._store, self._kind, families, task.name)
        self._compared: dict[str, _Overlap] = {}
        """The overlap with each old gate that has been compared with the new one, by its file."""

    def learn(self) -> Snapshot:
        """Run Algorithm 1, and return the version that has the new gate and expert."""
        with scratch_folder() as cache:
            data = self._extract_features(cache)
            gate = self._train_autoencoder(data)
            while True:
                old = self._other_tasks()
                related = self._measure_relatedness(old, data, gate)
                self._compare(map(old.task, _nearest(related)), data, gate)

                parent = self._options.parent or max(related, key=related.__getitem__, default=None)
                is_close = self._is_closely_related(parent, related)
                method: Transfer = "lwf" if is_close else "finetune"
                with self._train_expert(cache, old, parent, method, related) as expert:
                    if committed := self._commit(cache, old, data, gate, expert, related):
                        return committed
                log.info("A look-alike task has landed meanwhile. Training again, as its relative.")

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
        relatives = self._relatives(old)
        family = self._builder.load(old, relatives) if self._builder and relatives else None
        plans = make_plans(saved, method, family, self._workload.choices(saved), self._options)
        with self._backend.train(cache, plans, self._progress) as (plan, trained):
            threshold = self._kind.settings.lwf_threshold
            reason = explain(related, parent, self._options, threshold, plans, plan, trained)
            log.info("Trained the expert. %s", reason)
            yield _Expert(trained, parent if trained.inherited else None, reason)

    def _commit(
        self,
        cache: Path,
        old: Snapshot,
        data: GateData,
        gate: FittedGate,
        expert: _Expert,
        related: dict[str, float],
    ) -> Snapshot | None:
        """Commit onto the latest version, whatever other commands have changed since `old`.

        Returns None if the task now has relatives, and was trained as if it had none.
        """
        task, update = self._put(data, gate, expert, related), expert.trained.family_update
        while True:
            latest = self._other_tasks()
            self._compare(
                [t for t in latest.tasks.values() if t != old.tasks.get(t.name)], data, gate
            )
            family, overlaps, reason = None, self._overlaps(latest), expert.reason
            if self._builder and (relatives := self._relatives(latest)):
                if not update:
                    return None
                begin(self._progress, "joining its family")
                family = self._builder.join(latest, relatives, cache, update)
                reason += f" {explain_family(family)}"
            takes_from = _notable({name: each.forgetting for name, each in overlaps.items()})
            task = task.model_copy(update={"takes_from": takes_from, "reason": reason})
            if committed := self._store.commit_after(latest, task, self._task.replacing, family):
                return committed

    def _put(
        self, data: GateData, gate: FittedGate, expert: _Expert, related: dict[str, float]
    ) -> Task:
        survey, saved = self._task.survey, expert.trained.expert
        return Task(
            name=self._task.name,
            gate=self._store.put(serialise(gate.weights)),
            expert=self._store.put(serialise(saved.weights)),
            relatives=_nearest(related),
            takes_from={},
            parent=expert.parent,
            transfer=expert.trained.transfer,
            reason=expert.reason,
            notes=[*survey.notes, *data.notes],
            losses=expert.trained.losses,
            details={"samples": survey.samples, "fingerprint": survey.fingerprint} | saved.details,
        )

    def _compare(self, tasks: Iterable[Task], data: GateData, gate: FittedGate) -> None:
        """Estimate each task's overlap with the new gate, once, and ask if any would lose much."""
        if not (new := [task for task in tasks if task.gate not in self._compared]):
            return
        begin(self._progress, "checking what older tasks would lose")
        old = {
            task.name: OldGate(load_weights(self._store, task.gate), task.details.get("samples"))
            for task in new
        }
        lost = self._kind.estimate_forgetting(old, gate.weights, data)
        confusion = self._kind.estimate_confusion(old, gate.weights, data) if self._builder else {}
        log.info("Estimated forgetting: %s. Confusion: %s", lost, confusion)
        check_forgetting(self._task.name, _notable(lost), self._confirm)
        for task in new:
            overlap = _Overlap(lost.get(task.name, 0), confusion.get(task.name, 0))
            self._compared[task.gate] = overlap

    def _overlaps(self, old: Snapshot) -> dict[str, _Overlap]:
        compared = self._compared
        return {name: compared[t.gate] for name, t in old.tasks.items() if t.gate in compared}

    def _relatives(self, old: Snapshot) -> Relatives | None:
        """Find the tasks that routing confuses with the new one, in either direction."""
        return find_relatives(old, {task: max(each) for task, each in self._overlaps(old).items()})


def _notable(shares: dict[str, float]) -> dict[str, float]:
    return {task: round(share, 2) for task, share in shares.items() if share >= NOTABLE_SHARE}


def _nearest(related: dict[str, float]) -> dict[str, float]:
    return dict(islice(related.items(), RELATIVES))
