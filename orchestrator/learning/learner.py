"""Algorithm 1 of Aljundi, Chakravarty and Tuytelaars, "Expert Gate" (CVPR 2017)."""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from orchestrator.context import Context
from orchestrator.data.scratch import scratch_folder
from orchestrator.gating.kinds import gate_kind
from orchestrator.gating.kinds.base import FittedGate
from orchestrator.learning.backends import Backend
from orchestrator.learning.confirmation import Confirm, check_forgetting
from orchestrator.learning.families import FamilyBuilder, Relatives, explain_family, find_relatives
from orchestrator.learning.fingerprints import Fingerprints
from orchestrator.learning.options import LearnOptions
from orchestrator.learning.overlaps import Overlaps
from orchestrator.learning.plans import explain, make_plans
from orchestrator.progress import Progress, begin
from orchestrator.schemas import Suspect
from orchestrator.store.records import Task
from orchestrator.store.tensors import load_expert, serialise
from orchestrator.store.versions import Snapshot
from workloads.base import Data, GateData, Survey, Trained, validation_mask
from workloads.settings import Transfer

log = logging.getLogger(__name__)

RELATIVES = 20
"""The number of most related tasks that the store records, and that forgetting is checked for."""
MAX_VALIDATION_SAMPLES = 2048
MIN_RELATEDNESS = -999.0
"""The formula has no floor, and below this its digits mean nothing."""


class NewTask(NamedTuple):
    """A task to learn, whose data has been surveyed."""

    name: str
    data: Data
    survey: Survey
    replacing: Task | None = None


class Learned(NamedTuple):
    """The result of learning one task."""

    snapshot: Snapshot
    """The version that has its gate and expert."""
    suspects: list[Suspect]


class _Expert(NamedTuple):
    trained: Trained
    parent: str | None
    reason: str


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

    def learn(self) -> Learned:
        """Run Algorithm 1."""
        with scratch_folder() as cache:
            data = self._extract_features(cache)
            gate = self._train_autoencoder(data)
            overlaps = Overlaps(self._store, self._kind, gate.weights, data)
            while True:
                old = self._other_tasks()
                related = self._measure_relatedness(old, data, gate)
                self._confirm_forgetting(overlaps, map(old.task, nearest(related)))
                relatives = find_relatives(old, overlaps.confusion(old))

                with self._train_expert(cache, gate, old, related, relatives) as expert:
                    task = self._write_files(data, gate, expert, related)
                    if committed := self._commit(task, expert.trained, cache, old, overlaps):
                        return Learned(committed, suspects_of(gate, data))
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
        self._options.check(old.tasks)
        if not old.tasks:
            return {}
        rows = validation_mask(data.folds).nonzero()[:, 0]
        features = data.features[rows[:: math.ceil(len(rows) / MAX_VALIDATION_SAMPLES)]]
        totals = self._backend.gates.total_errors(old.version, features, self._options.parent)
        related = {
            task: relatedness(gate.validation_error, total / len(features))
            for total, task in sorted(zip(totals.values(), totals, strict=True))
            if task in old.tasks
        }
        log.info("Relatedness to the old tasks: %s", nearest(related))
        return related

    def _confirm_forgetting(self, overlaps: Overlaps, tasks: Iterable[Task]) -> None:
        """Estimate the share of each task's inputs that the gate takes, and ask if any is large."""
        if tasks := list(tasks):
            begin(self._progress, "checking what older tasks would lose")
            self._check_losses(overlaps.compare(tasks))

    def _check_losses(self, losses: dict[str, float]) -> None:
        check_forgetting(self._task.name, losses, self._confirm)

    @contextmanager
    def _train_expert(
        self,
        cache: Path,
        gate: FittedGate,
        old: Snapshot,
        related: dict[str, float],
        relatives: Relatives | None,
    ) -> Iterator[_Expert]:
        """Train from the most related expert: by LwF if it is closely related, else by fine-tuning.

        The user's options or validation may overrule that. If the block fails, the backend keeps
        the expert for the next try.
        """
        parent = self._options.parent or max(related, key=related.__getitem__, default=None)
        threshold = self._kind.settings.lwf_threshold
        is_close = parent is not None and (threshold is None or related[parent] > threshold)
        method: Transfer = "lwf" if is_close else "finetune"

        saved = load_expert(self._store, old.task(parent)) if parent else None
        family = self._builder.load(old, relatives) if self._builder and relatives else None
        plans = make_plans(saved, method, family, self._workload.choices(saved), self._options)
        plans = [replace(plan, mislabelled=gate.mislabelled) for plan in plans]
        with self._backend.train(cache, plans, self._progress) as (plan, trained):
            reason = explain(related, parent, self._options, threshold, plans, plan, trained)
            log.info("Trained the expert. %s", reason)
            yield _Expert(trained, parent if trained.inherited else None, reason)

    def _write_files(
        self, data: GateData, gate: FittedGate, expert: _Expert, related: dict[str, float]
    ) -> Task:
        survey, saved = self._task.survey, expert.trained.expert
        can_extend = self._workload.extensions is not None
        return Task(
            name=self._task.name,
            gate=self._store.put(serialise(gate.weights)),
            expert=self._store.put(serialise(saved.weights)),
            fingerprints=Fingerprints.of(data).save(self._store) if can_extend else None,
            relatives=nearest(related),
            takes_from={},
            parent=expert.parent,
            transfer=expert.trained.transfer,
            reason=expert.reason,
            notes=[*survey.notes, *data.notes],
            losses=expert.trained.losses,
            details={"samples": survey.samples, "fingerprint": survey.fingerprint} | saved.details,
        )

    def _commit(
        self, task: Task, trained: Trained, cache: Path, old: Snapshot, overlaps: Overlaps
    ) -> Snapshot | None:
        """Commit onto the latest version, whatever other commands have changed since `old`.

        Returns None if the task now has relatives, and was trained as if it had none.
        """
        while True:
            latest, family, reason = self._other_tasks(), None, task.reason
            self._confirm_forgetting(overlaps, latest.changed_since(old))
            if self._builder and (relatives := find_relatives(latest, overlaps.confusion(latest))):
                if not trained.family_update:
                    return None
                begin(self._progress, "joining its family")
                family = self._builder.join(latest, relatives, cache, trained.family_update)
                reason += f" {explain_family(family)}"
            final = task.model_copy(
                update={"takes_from": overlaps.takes_from(latest), "reason": reason}
            )
            if committed := self._store.commit_after(latest, final, self._task.replacing, family):
                return committed


def suspects_of(gate: FittedGate, data: GateData) -> list[Suspect]:
    """Name the samples whose labels look wrong, if the workload has classes."""
    classes, labels = data.classes, data.groups.tolist()
    return [
        {"input": data.names[row], "label": classes[labels[row]], "suggested": classes[suggested]}
        for row, suggested in (gate.suspects.items() if classes else ())
    ]


def nearest(related: dict[str, float]) -> dict[str, float]:
    """Keep the most related tasks."""
    return dict(islice(related.items(), RELATIVES))
