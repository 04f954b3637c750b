"""A namespace's versions, and its ensemble at one of them.

A namespace may have 100,000 tasks, so a task's record is parsed only when it is looked up.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import islice
from typing import Self
from unicodedata import normalize

from pydantic import Field

from orchestrator.schemas import Action, TaskRecord
from orchestrator.store.records import DEFAULT_NAMESPACE, Change, Family, Task, owners_of
from workloads.base import Json
from workloads.errors import ExpertGateError
from workloads.settings import Settings
from workloads.spelling import command, option

PARSED_ENTRIES = 8192


@dataclass(eq=False, slots=True)
class Entry:
    """A log entry in outline: enough to replay the log without parsing any task."""

    texts: Sequence[bytes]
    row: int
    """The whole change is `texts[row]`, in JSON."""
    checksum: str
    action: Action
    base: int | None = None
    pin: int | None = None
    lose: Sequence[int] = ()
    remove: Sequence[str] = ()
    gates: Mapping[str, str] = field(default_factory=dict)
    """The gate file of each task that it adds."""
    families: Sequence[Json] = ()

    @classmethod
    def of(cls, change: Change, checksum: str) -> Self:
        """Outline a change."""
        parts = change.model_dump(include={"action", "base", "pin", "lose", "remove", "families"})
        gates = {task.name: task.gate for task in change.add}
        return cls([change.model_dump_json().encode()], 0, checksum, gates=gates, **parts)

    @property
    def change(self) -> Change:
        """The whole change."""
        return _parse(self)


@lru_cache(PARSED_ENTRIES)
def _parse(entry: Entry) -> Change:
    return Change.model_validate_json(entry.texts[entry.row])


@dataclass(frozen=True, eq=False)
class Tasks(Mapping[str, Task]):
    """Tasks by name, in the order in which they were learned."""

    entries: Mapping[str, Entry] = field(default_factory=dict)
    """The entry that last put in each task."""

    def __getitem__(self, name: str) -> Task:
        return next(task for task in self.entries[name].change.add if task.name == name)

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def gate(self, name: str) -> str:
        """Return a task's gate file, without parsing its record."""
        return self.entries[name].gates[name]


class TaskListing(Settings):
    """Which tasks to list. By default, all."""

    search: str = Field("", description="Those with this in their name or a class's, in any case.")
    offset: int = Field(0, ge=0, lt=1 << 31, description="Skip this many.")
    limit: int | None = Field(None, ge=1, lt=1 << 31, description="List at most this many.")


@dataclass(frozen=True)
class Version:
    """Identifies one state of one namespace of one store."""

    number: int
    """The namespace's own count of its changes, which says nothing of any other's."""
    checksum: str
    """Of the log up to here, so that equal checksums mean equal contents."""
    namespace: str = DEFAULT_NAMESPACE

    @property
    def owner(self) -> str:
        """The subject of a message about it."""
        is_default = self.namespace == DEFAULT_NAMESPACE
        return "The store" if is_default else f"The namespace {self.namespace!r}"


@dataclass(frozen=True)
class Snapshot:
    """One namespace's ensemble at one version."""

    version: Version
    tasks: Tasks = field(default_factory=Tasks)
    families: Mapping[int, Family] = field(default_factory=dict)

    @cached_property
    def family_of(self) -> dict[str, Family]:
        """The family of each task that has one."""
        return {task: family for family in self.families.values() for task in family.members}

    @cached_property
    def owners(self) -> dict[str, str]:
        """For each file of its tasks and families, a task that needs the file."""
        return owners_of(self.tasks.values(), self.families.values())

    def describe(self, name: str) -> TaskRecord:
        """Return the record of a task that users see."""
        family = self.family_of.get(name)
        return self.task(name).describe(family.number if family else None)

    def listing(self, asked: TaskListing) -> list[TaskRecord]:
        """Describe the tasks that a user asked for."""
        wanted = normalize("NFC", asked.search.casefold())

        def has_it(name: str) -> bool:
            return wanted in normalize("NFC", name.casefold())

        def matches(name: str) -> bool:
            return has_it(name) or any(map(has_it, self.tasks[name].classes))

        page = islice(islice(filter(matches, self.tasks), asked.offset, None), asked.limit)
        return list(map(self.describe, page))

    def task(self, name: str, hint: str = "") -> Task:
        """Return a task, or raise an error whose message ends with the hint."""
        if name not in self.tasks:
            raise ExpertGateError(
                f"{self.version.owner} has no task named {name!r}. "
                f"{command('tasks')} lists those that it has{hint}.",
                "task_not_found",
            )
        return self.tasks[name]

    def check_free(self, name: str) -> None:
        """Raise if a task has this name."""
        if name in self.tasks:
            raise ExpertGateError(
                f"{self.version.owner} already has a task named {name!r}. "
                f"Add to it with {option('extend', True)}, learn it anew with "
                f"{option('replace', True)}, or give the new one another name with NAME=PATH.",
                "already_exists",
            )

    def changed_since(self, old: "Snapshot") -> list[Task]:
        """Return the tasks that an older version lacks, or has in another form."""
        before, now = old.tasks.entries, self.tasks.entries
        moved = [name for name, entry in now.items() if entry is not before.get(name)]
        return [self.tasks[name] for name in moved if self.tasks[name] != old.tasks.get(name)]

    def check_unchanged(self, task: Task) -> None:
        """Raise unless this task is still as a command found it."""
        if self.tasks.get(task.name) != task:
            raise ExpertGateError(
                "Another command changed this task in the meantime. "
                f"Look at {command('history')}, and run this one again if you still want to.",
                "conflict",
            )

    def without(self, name: str) -> "Snapshot":
        """Return the same snapshot with one task left out."""
        if name not in self.tasks:
            return self
        tasks = Tasks({key: entry for key, entry in self.tasks.entries.items() if key != name})
        families = [family.without(name) for family in self.families.values()]
        return Snapshot(self.version, tasks, {f.number: f for f in families if f.members})

    def check_not_empty(self) -> None:
        """Raise if there are no tasks."""
        if not self.tasks:
            raise ExpertGateError(
                f"{self.version.owner} has no tasks at version {self.version.number}. "
                f"Learn one with {command('learn')}, or name another {option('namespace')}.",
                "task_not_found",
            )


@dataclass
class Timeline:
    """One namespace's part of the log."""

    first: Version
    """Version 0, which has no tasks."""
    entries: list[Entry] = field(default_factory=list)
    """The entry at index N made version N + 1."""
    lost: set[int] = field(default_factory=set)
    pinned: int | None = None
    """The version at which servers are held. A rollback does not change it."""

    @property
    def latest(self) -> Version:
        """The last version that has been read."""
        return self.version(len(self.entries))

    @property
    def served(self) -> Version:
        """The version that servers should answer from: the pinned one, or the latest."""
        return self.latest if self.pinned is None else self.version(self.pinned)

    @property
    def changes(self) -> list[Change]:
        """Every entry, parsed."""
        return [entry.change for entry in self.entries]

    def has(self, number: int | None) -> bool:
        """Whether this version has been read."""
        return number is not None and 0 <= number <= len(self.entries)

    def version(self, number: int) -> Version:
        """Return the version with this number."""
        checksum = self.entries[number - 1].checksum if number else self.first.checksum
        return Version(number, checksum, self.first.namespace)

    def add(self, entry: Entry) -> None:
        """Record the entry that makes the next version."""
        if max(entry.base or 0, entry.pin or 0) > len(self.entries):
            raise ValueError("it rests on itself")
        self.entries.append(entry)
        self.lost.update(entry.lose)
        if entry.action in ("pin", "unpin"):
            self.pinned = entry.pin

    def replay(self, wanted: int, recent: Snapshot | None) -> Snapshot:
        """Make a version: from a recent one if it descends from that, or else from the start."""
        start, number, entries = recent or Snapshot(self.first), wanted, []
        while number not in (0, start.version.number):
            entries.append(entry := self.entries[number - 1])
            number = number - 1 if entry.base is None else entry.base
        if not number:
            start = Snapshot(self.first)
        if not entries:
            return start
        tasks, changed = dict(start.tasks.entries), {}
        for entry in reversed(entries):
            for name in entry.remove:
                tasks.pop(name, None)
            for name in entry.gates:
                tasks[name] = entry
            for family in entry.families:
                changed[family["number"]] = family
        families = {**start.families, **{n: Family(**each) for n, each in changed.items()}}
        living = {number: family for number, family in families.items() if family.members}
        return Snapshot(self.version(wanted), Tasks(tasks), living)
