"""Decides which family a new task joins, and builds that family's next version."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from orchestrator.gating.kinds.base import GateKind
from orchestrator.store.records import Family
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_family, load_weights, serialise
from orchestrator.store.versions import Snapshot
from workloads.base import Families, SavedFamily, Weights
from workloads.class_statistics import ClassStatistics

MIN_CONFUSION = 0.025
"""A task joins a family, or another task, that routing confuses it with on this share of inputs."""
MAX_MEMBERS = 100
"""A family's file holds every member's class means, and is written anew when a task joins."""
MAX_NAMED = 3


class Relatives(NamedTuple):
    """The old tasks that a new one is confused with."""

    family: Family | None
    """The family to join. With None, one is founded."""
    others: tuple[str, ...]
    """Tasks of no family, which join too."""

    @property
    def names(self) -> tuple[str, ...]:
        """All of the tasks."""
        return (self.family.members if self.family else ()) + self.others


def find_relatives(old: Snapshot, confusion: Mapping[str, float]) -> Relatives | None:
    """Choose the most confused family that has room, and the confused tasks that have none."""
    shares = {
        family: sum(confusion.get(task, 0) for task in family.members)
        for family in old.families.values()
        if len(family.members) < MAX_MEMBERS
    }
    family = max(shares, key=shares.__getitem__, default=None)
    if family and shares[family] < MIN_CONFUSION:
        family = None
    others = [
        task
        for task in sorted(confusion, key=lambda task: -confusion[task])
        if confusion[task] >= MIN_CONFUSION and task in old.tasks and task not in old.family_of
    ]
    room = MAX_MEMBERS - 1 - (len(family.members) if family else 0)
    return Relatives(family, tuple(others[:room])) if family or others else None


def explain_family(family: Family) -> str:
    """Write the sentence of a new member's `reason` about its family."""
    others = family.members[:-1]
    named = ", ".join(others) if len(others) <= MAX_NAMED else f"{len(others)} other tasks"
    return f"The gates confuse it with its family ({named}), so a shared adapter tells them apart."


def rewrite_family(
    store: Store, snapshot: Snapshot, task: str, change: Callable[[SavedFamily], Weights]
) -> Family | None:
    """Write the changed weights of a task's family, if it has one, and return its new record."""
    if not (family := snapshot.family_of.get(task)):
        return None
    weights = change(load_family(store, snapshot, family))
    return family.model_copy(update={"file": store.put(serialise(weights))})


class FamilyBuilder:
    """Reads and writes the family of one new task."""

    def __init__(self, store: Store, kind: GateKind, families: Families, task: str) -> None:
        self._store, self._kind, self._families, self._task = store, kind, families, task

    def load(self, old: Snapshot, relatives: Relatives) -> SavedFamily:
        """Read the family that the task will join."""
        family = relatives.family
        return load_family(self._store, old, family) if family else SavedFamily()

    def join(self, old: Snapshot, relatives: Relatives, cache: Path, update: Weights) -> Family:
        """Write the family as it will be in the version after `old`, and return its record."""
        others = {
            task: ClassStatistics.load(
                self._kind.load(load_weights(self._store, old.task(task).gate))
            )
            for task in relatives.others
        }
        weights = self._families.join(self.load(old, relatives), self._task, cache, update, others)
        return Family(
            number=relatives.family.number if relatives.family else old.version.number + 1,
            file=self._store.put(serialise(weights)),
            members=(*relatives.names, self._task),
        )
