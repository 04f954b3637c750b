"""The contents of the log's entries. docs/store.md describes the format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Literal, cast

from pydantic import AwareDatetime, Field

from orchestrator.schemas import HistoryRecord, TaskRecord
from workloads.base import Json
from workloads.errors import ExpertGateError
from workloads.settings import GateSettings, Settings
from workloads.spelling import command, option

FORMAT = 1

FILE_NAME = "[0-9a-f]{64}-[0-9a-f]{16}"
File = Annotated[str, Field(pattern=f"^{FILE_NAME}$")]
"""A file's name: the SHA-256 of its content, and a random part so that no name is ever reused."""


class Manifest(Settings):
    """Entry 0: what every task in the store shares."""

    format: int = FORMAT
    time: AwareDatetime
    workload: str
    settings: Json
    weights: File
    gates: GateSettings


class Task(Settings):
    """One task as the log keeps it: its two files, and the account of how it was learned."""

    name: str
    gate: File
    expert: File
    relatives: dict[str, float]
    """Its relatedness to the most related of the older tasks, in falling order."""
    takes_from: dict[str, float]
    """Older tasks whose inputs its gate is likely to take, with the share of them."""
    parent: str | None
    """The task whose expert's weights were inherited."""
    transfer: str
    reason: str
    notes: Sequence[str] = []
    """Warnings about its data."""
    losses: dict[str, float]
    details: Json
    """The workload's own description of the expert."""

    @property
    def files(self) -> set[str]:
        """The names of its gate and expert files."""
        return {self.gate, self.expert}

    def describe(self) -> TaskRecord:
        """Return the record that users see."""
        related, relatedness = next(iter(self.relatives.items()), (None, None))
        own = self.model_dump(exclude={"name", "gate", "expert", "relatives", "details"})
        head = {"name": self.name, "related": related, "relatedness": relatedness}
        return cast(TaskRecord, head | own | self.details)


class Change(Settings):
    """Every entry after the first: start from `base`, take out `remove`, then put in `add`."""

    time: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))
    action: Literal["learn", "replace", "remove", "rollback", "gc"]
    base: int | None = Field(None, ge=0)
    """The version that is changed; by default, the one before."""
    remove: Sequence[str] = ()
    add: Sequence[Task] = ()
    delete: Sequence[File] = ()
    """Files that may go from now on. No later entry names them."""
    lose: Sequence[int] = ()
    """The versions that needed those files."""

    def describe(self, version: int, lost: bool) -> HistoryRecord:
        """Return the record that users see, given the version that it made."""
        names = dict.fromkeys([*self.remove, *(task.name for task in self.add)])
        return {
            "version": version,
            "time": self.time.isoformat(timespec="seconds"),
            "action": self.action,
            "tasks": list(names),
            "to": self.base,
            "lost": lost,
        }


@dataclass(frozen=True)
class Version:
    """Identifies one state of one store."""

    number: int
    checksum: str
    """Of the log up to here, so that equal checksums mean equal contents."""


@dataclass(frozen=True)
class Snapshot:
    """The ensemble at one version."""

    version: Version
    tasks: Mapping[str, Task]

    def task(self, name: str, hint: str = "") -> Task:
        """Return a task, or raise an error whose message ends with the hint."""
        if name not in self.tasks:
            raise ExpertGateError(
                f"The store has no task named {name!r}. "
                f"{command('tasks')} lists those that it has{hint}.",
                "task_not_found",
            )
        return self.tasks[name]

    def check_free(self, name: str) -> None:
        """Raise if a task has this name."""
        if name in self.tasks:
            raise ExpertGateError(
                f"The store already has a task named {name!r}. "
                f"Give the new one another name with NAME=PATH, or use {option('replace', True)}.",
                "already_exists",
            )

    def without(self, name: str) -> "Snapshot":
        """Return the same snapshot with one task left out."""
        return Snapshot(self.version, {key: t for key, t in self.tasks.items() if key != name})

    def check_not_empty(self) -> None:
        """Raise if there are no tasks."""
        if not self.tasks:
            raise ExpertGateError(
                f"The store has no tasks at version {self.version.number}. "
                f"Learn one with {command('learn')}.",
                "task_not_found",
            )
