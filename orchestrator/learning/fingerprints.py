"""The fingerprints of the samples that a task has learned, and what new data changes in them."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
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
    recorrected: list[LabelledSample]
    """The samples whose label has been corrected before, and would change again."""


@dataclass(frozen=True)
class Fingerprints:
    """One entry for each sample in a task's class statistics."""

    fingerprints: Tensor
    """[samples]"""
    labels: Tensor
    """[samples] indices of the task's classes."""
    corrected: Tensor
    """[samples] booleans, true where the label is a correction."""

    @classmethod
    def of(cls, data: GateData, corrected: Collection[int] = ()) -> Self:
        """List the samples that a gate was fitted to, given the fingerprints of corrections."""
        learned = data.folds != VALIDATION_ONLY
        fingerprints = torch.tensor(data.fingerprints)[learned]
        return cls(fingerprints, data.groups[learned], _among(fingerprints, corrected))

    @classmethod
    def load(cls, store: Store, task: Task) -> Self:
        """Read a task's file."""
        assert task.fingerprints
        return cls(**load_weights(store, task.fingerprints))

    def save(self, store: Store) -> str:
        """Write a file, and return its name. They are sorted, to reveal nothing of their order."""
        return store.put(serialise(vars(self[self.fingerprints.argsort(stable=True)])))

    def relabel(self, mapping: ClassMapping) -> Self:
        """Move the samples to their new classes, and forget those of a dropped one."""
        labels = torch.tensor(mapping.targets)[self.labels]
        return replace(self, labels=labels)[labels != DROPPED]

    def without(self, fingerprints: Collection[int]) -> Self:
        """Forget some samples."""
        return self[~_among(self.fingerprints, fingerprints)]

    def __getitem__(self, rows: Tensor) -> Self:
        return type(self)(*(column[rows] for column in vars(self).values()))

    def __add__(self, other: Self) -> Self:
        columns = zip(vars(self).values(), vars(other).values(), strict=True)
        return type(self)(*map(torch.cat, columns))

    def compare(self, classes: Sequence[str], samples: Collection[LabelledSample]) -> Difference:
        """Find which samples are new, and which were learned under other labels."""
        given, learned = defaultdict(set), defaultdict(list)
        for fingerprint, label in samples:
            given[fingerprint].add(label)
        seen = self[_among(self.fingerprints, given)]
        pairs = zip(seen.fingerprints.tolist(), seen.labels.tolist(), strict=True)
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
        corrected = set(seen.fingerprints[seen.corrected].tolist())
        again = sorted(sample for sample in added if sample.fingerprint in corrected)
        return Difference(ClassMapping.between(classes, after), added, retracted, record, again)


def _among(fingerprints: Tensor, wanted: Collection[int]) -> Tensor:
    return torch.isin(fingerprints, torch.tensor(list(wanted), dtype=torch.long))
