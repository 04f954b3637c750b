"""The fingerprints of the samples that a task has learned, and what new data changes in them."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from orchestrator.schemas import ExtensionRecord
from orchestrator.store.records import Task
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_weights, serialise
from workloads.base import DROPPED, VALIDATION_ONLY, ClassMapping, GateData, LabelledSample


class Difference(NamedTuple):
    """What new data changes in a task. The first three fields are those of `Extension`."""

    mapping: ClassMapping
    added: set[LabelledSample]
    retracted: dict[int, list[int]]
    record: ExtensionRecord


@dataclass(frozen=True)
class Fingerprints:
    """One entry for each sample in a task's class statistics."""

    fingerprints: Tensor
    """[samples]"""
    labels: Tensor
    """[samples] indices of the task's classes."""

    @classmethod
    def of(cls, data: GateData) -> Self:
        """List the samples that a gate was fitted to."""
        learned = data.folds != VALIDATION_ONLY
        return cls(torch.tensor(data.fingerprints)[learned], data.groups[learned])

    @classmethod
    def load(cls, store: Store, task: Task) -> Self:
        """Read a task's file."""
        assert task.fingerprints
        saved = load_weights(store, task.fingerprints)
        return cls(saved["fingerprints"], saved["labels"].long())

    def save(self, store: Store) -> str:
        """Write a file, and return its name. They are sorted, to reveal nothing of their order."""
        fingerprints, order = self.fingerprints.sort(stable=True)
        tensors = {"fingerprints": fingerprints, "labels": self.labels[order].int()}
        return store.put(serialise(tensors))

    def relabel(self, mapping: ClassMapping) -> Self:
        """Move the samples to their new classes, and forget those of a dropped one."""
        labels = torch.tensor(mapping.targets)[self.labels]
        return type(self)(self.fingerprints[labels != DROPPED], labels[labels != DROPPED])

    def without(self, fingerprints: Collection[int]) -> Self:
        """Forget some samples."""
        kept = ~self._among(fingerprints)
        return type(self)(self.fingerprints[kept], self.labels[kept])

    def __add__(self, other: Self) -> Self:
        fingerprints = torch.cat([self.fingerprints, other.fingerprints])
        return type(self)(fingerprints, torch.cat([self.labels, other.labels]))

    def compare(self, classes: Sequence[str], samples: Collection[LabelledSample]) -> Difference:
        """Find which samples are new, and which were learned under other labels."""
        given, learned = defaultdict(set), defaultdict(list)
        for fingerprint, label in samples:
            given[fingerprint].add(label)
        seen = self._among(given)
        pairs = zip(self.fingerprints[seen].tolist(), self.labels[seen].tolist(), strict=True)
        for fingerprint, index in pairs:
            learned[fingerprint].append(index)
        retracted = {
            fingerprint: indices
            for fingerprint, indices in learned.items()
            if {classes[index] for index in indices} != given[fingerprint]
        }
        added = {s for s in samples if s.fingerprint not in learned or s.fingerprint in retracted}

        labels = {sample.label for sample in added}
        left = set(self.without(retracted).labels.tolist())
        kept = [name for index, name in enumerate(classes) if index in left or name in labels]
        after = [*kept, *sorted(labels.difference(classes))]
        record: ExtensionRecord = {
            "added": len(given) - len(learned),
            "corrected": len(retracted),
            "already_learned": len(learned) - len(retracted),
            "new_classes": after[len(kept) :],
            "emptied_classes": sorted(set(classes).difference(kept)),
        }
        return Difference(ClassMapping.between(classes, after), added, retracted, record)

    def _among(self, fingerprints: Collection[int]) -> Tensor:
        return torch.isin(self.fingerprints, torch.tensor(list(fingerprints), dtype=torch.long))
