"""What the log's entries say. docs/store.md describes the format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import AwareDatetime, Field

from workloads.base import Json
from workloads.errors import ExpertGateError
from workloads.settings import GateSettings, Settings

FORMAT = 1

FILE_NAME = "[0-9a-f]{64}-[0-9a-f]{16}"
File = Annotated[str, Field(pattern=f"^{FILE_NAME}$")]
"""The SHA-256 of its content, and a random part. No name is used twice, so none comes back."""


class Manifest(Settings):
    """Entry 0: what every task in the store shares."""

    format: int = FORMAT
    time: AwareDatetime
    workload: str
    settings: Json
    weights: File
    gates: GateSettings


class Task(Settings):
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
    """What was amiss in its data."""
    losses: dict[str, float]
    details: Json
    """The workload's own description of the expert."""

    @property
    def files(self) -> set[str]:
        return {self.gate, self.expert}

    def describe(self) -> Json:
        related, relatedness = next(iter(self.relatives.items()), (None, None))
        own = self.model_dump(exclude={"name", "gate", "expert", "relatives", "details"})
        return (
            {"name": self.name, "related": related, "relatedness": relatedness} | own | self.details
        )


class Change(Settings):
    """Every later entry: go back to `base`, take out `remove`, then put in `add`."""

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

    def describe(self) -> Json:
        names = dict.fromkeys([*self.remove, *(task.name for task in self.add)])
        time = self.time.isoformat(timespec="seconds")
        return {"time": time, "action": self.action, "tasks": list(names), "to": self.base}


@dataclass(frozen=True)
class Version:
    number: int
    checksum: str
    """Of the log up to here, so that equal checksums mean equal contents."""


@dataclass(frozen=True)
class Snapshot:
    """The ensemble at one version."""

    version: Version
    tasks: Mapping[str, Task]

    def task(self, name: str, hint: str = "") -> Task:
        if name not in self.tasks:
            raise ExpertGateError(
                f"The store has no task named {name!r}. "
                f"`expertgate tasks` lists those that it has{hint}."
            )
        return self.tasks[name]

    def check_free(self, name: str) -> None:
        if name in self.tasks:
            raise ExpertGateError(
                f"The store already has a task named {name!r}. "
                "Give the new one another name with NAME=PATH, or use --replace."
            )

    def without(self, name: str) -> "Snapshot":
        return Snapshot(self.version, {key: t for key, t in self.tasks.items() if key != name})

    def check_not_empty(self) -> None:
        if not self.tasks:
            raise ExpertGateError(
                f"The store has no tasks at version {self.version.number}. "
                "Learn one with `expertgate learn DATA`."
            )
