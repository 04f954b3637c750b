"""Extends a task with new classes, new samples and corrected labels, from the new data alone."""

from functools import partial
from pathlib import Path

from orchestrator.context import Context
from orchestrator.data.scratch import scratch_folder
from orchestrator.gating.kinds.base import FittedGate
from orchestrator.gating.kinds.linear.gate import LinearGate
from orchestrator.learning.backends import Backend
from orchestrator.learning.confirmation import Confirm, check_forgetting, listed
from orchestrator.learning.families import rewrite_family
from orchestrator.learning.fingerprints import Difference, Fingerprints
from orchestrator.learning.learner import Learned, Learner, NewTask, nearest, suspects_of
from orchestrator.learning.options import LearnOptions
from orchestrator.learning.overlaps import Overlaps
from orchestrator.progress import begin
from orchestrator.schemas import ExtensionRecord
from orchestrator.store.records import Task
from orchestrator.store.tensors import load_expert, load_weights, serialise
from orchestrator.store.versions import Snapshot
from workloads.base import Extension, GateData, Plan, Trained
from workloads.class_statistics import ClassStatistics


class Extender(Learner):
    """Algorithm 1 for a task that exists, with its own gate as prior and its expert as parent."""

    def __init__(
        self,
        task: NewTask,
        difference: Difference,
        options: LearnOptions,
        context: Context,
        backend: Backend,
        confirm: Confirm,
    ) -> None:
        """The task that is being extended is `task.replacing`."""
        super().__init__(task, options, context, backend, confirm)
        assert task.replacing
        self._old, self._difference = task.replacing, difference
        self._old_gate = load_weights(self._store, self._old.gate)

    def learn(self) -> Learned:
        """Update the gate, the expert and the family, and commit them as one version."""
        with scratch_folder() as cache:
            data = self._extract_features(cache)
            gate = self._train_autoencoder(data)
            overlaps = Overlaps(self._store, self._kind, gate.weights, data)
            others = self._other_tasks()
            related = self._measure_relatedness(others, data, gate)
            self._confirm_forgetting(overlaps, map(others.task, nearest(related)))

            plan = Plan(load_expert(self._store, self._old), "lwf", depth=self._options.depth)
            with self._backend.train(cache, [plan], self._progress) as (_, trained):
                task = self._changed_task(data, gate, trained)
                return Learned(self._amend(task, cache, others, overlaps), suspects_of(gate, data))

    def _extract_features(self, cache: Path) -> GateData:
        mapping, added, retracted, *_ = self._difference
        extension = Extension(mapping, added, retracted, ClassStatistics.load(self._old_gate))
        advance = begin(self._progress, "extracting features", len(added))
        assert self._workload.extensions
        return self._workload.extensions.cache(
            self._task.data, extension, cache, advance, self._backend.mapper
        )

    def _train_autoencoder(self, data: GateData) -> FittedGate:
        begin(self._progress, "updating the gate")
        assert isinstance(self._kind, LinearGate)
        return self._kind.extend(self._old_gate, data)

    def _check_losses(self, losses: dict[str, float]) -> None:
        """Ask only about what goes beyond the overlap that the two tasks had before."""
        others, name = self._other_tasks().tasks, self._old.name
        before = {task: others[task].takes_from.get(name, 0) for task in losses.keys() & others}
        further = {
            task: losses[task] - max(share, self._old.takes_from.get(task, 0))
            for task, share in before.items()
        }
        check_forgetting(name, further, self._confirm)

    def _changed_task(self, data: GateData, gate: FittedGate, trained: Trained) -> Task:
        old, (mapping, _, retracted, *_) = self._old, self._difference
        kept = Fingerprints.load(self._store, old).without(retracted).relabel(mapping)
        update = {
            "gate": self._store.put(serialise(gate.weights)),
            "expert": self._store.put(serialise(trained.expert.weights)),
            "fingerprints": (kept + Fingerprints.of(data, retracted)).save(self._store),
            "reason": trained.reason,
            "notes": [*self._task.survey.notes, *data.notes],
            "details": {"fingerprint": old.details["fingerprint"]} | trained.expert.details,
        }
        if trained.losses:
            update |= {"transfer": trained.transfer, "losses": trained.losses}
        return old.model_copy(update=update)

    def _amend(self, task: Task, cache: Path, others: Snapshot, overlaps: Overlaps) -> Snapshot:
        """Commit onto the latest version, unless another command has changed this task."""
        families, summary = self._workload.families, summarise(self._difference.record)
        extend = partial(families.extend, task=task.name, folder=cache) if families else None
        while True:
            (latest := self._store.snapshot()).check_unchanged(self._old)
            rest = latest.without(task.name)
            self._confirm_forgetting(overlaps, rest.changed_since(others))
            takes_from = dict(self._old.takes_from)
            for name, share in overlaps.takes_from(rest).items():
                takes_from[name] = max(share, takes_from.get(name, 0))
            family = rewrite_family(self._store, latest, task.name, extend) if extend else None
            final = task.model_copy(update={"takes_from": takes_from})
            if committed := self._store.amend(latest, final, family, "extend", summary):
                return committed


def summarise(record: ExtensionRecord) -> str:
    """Say in a few words what an extension changed."""
    counts = {"samples added": record["added"], "labels corrected": record["corrected"]}
    names = {"new": record["new_classes"], "emptied": record["emptied_classes"]}
    parts = [f"{what} {count}" for what, count in counts.items() if count]
    parts += [f"{kind} classes {listed(own)}" for kind, own in names.items() if own]
    return "; ".join(parts)
