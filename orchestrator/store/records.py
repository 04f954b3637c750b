"""The contents of the log's entries. docs/store.md describes the format."""

import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Annotated, cast

from pydantic import AwareDatetime, Field

from orchestrator.schemas import Action, HistoryRecord, TaskRecord
from workloads.base import Json
from workloads.errors import ExpertGateError
from workloads.settings import GateSettings, Settings

FORMAT = 2

FILE_NAME = "[0-9a-f]{64}-[0-9a-f]{16}"
File = Annotated[str, Field(pattern=f"^{FILE_NAME}$")]
"""A file's name: the SHA-256 of its content, and a random part so that no name is ever reused."""

DEFAULT_NAMESPACE = "default"
NAMESPACE_NAME = "[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"


def check_namespace(name: str) -> str:
    """Return the name, or raise unless it is fit for a file's name, a URL and a metric's label."""
    if not (isinstance(name, str) and re.fullmatch(NAMESPACE_NAME, name)):
        raise ExpertGateError(
            f"{name!a:.80} cannot name a namespace. Use up to 63 ASCII letters, digits, hyphens, "
            "underscores and dots, starting with a letter or a digit.",
            "invalid_option",
        )
    return name


class Manifest(Settings):
    """Entry 0: what every task in the store shares."""

    format: int = FORMAT
    time: AwareDatetime
    workload: str
    settings: Json
    weights: File
    gates: GateSettings


class Task(Settings):
    """One task as the log keeps it: its files, and the account of how it was learned."""

    name: str
    gate: File
    expert: File
    fingerprints: File | None = None
    """Its samples' fingerprints and classes. Only a task that has them can be extended."""
    renames: Sequence[tuple[str, str | None]] = []
    """Each class that was renamed or dropped, in order, with its new name if it has one."""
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
        """The names of its files."""
        return set(filter(None, (self.gate, self.expert, self.fingerprints)))

    @property
    def classes(self) -> list[str]:
        """Its class names, if it has classes."""
        return list(self.details.get("classes", ()))

    def current_name(self, name: str, since: int = 0) -> str | None:
        """Follow a class through the renames after the first `since`. None if it was dropped."""
        current: str | None = name
        for old, new in self.renames[since:]:
            current = new if current == old else current
        return current

    def describe(self, family: int | None = None) -> TaskRecord:
        """Return the record that users see, given the number of its family."""
        related, relatedness = next(iter(self.relatives.items()), (None, None))
        own = self.model_dump(
            exclude={"name", "gate", "expert", "fingerprints", "renames", "relatives", "details"}
        )
        head = {"name": self.name, "related": related, "relatedness": relatedness}
        return cast(TaskRecord, head | own | {"family": family} | self.details)


class Family(Settings):
    """Tasks that their gates confuse, with the shared weights that tell them apart."""

    number: int
    """The version that founded it."""
    file: File
    """The shared weights, with every member's statistics under them."""
    members: tuple[str, ...]

    def without(self, task: str) -> "Family":
        """Return the same family with one member left out."""
        return self.model_copy(update={"members": tuple(m for m in self.members if m != task)})


class Change(Settings):
    """Every entry after the first: start from `base`, take out `remove`, then put in `add`."""

    format: int = FORMAT
    time: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))
    namespace: str = Field(DEFAULT_NAMESPACE, pattern=f"^{NAMESPACE_NAME}$")
    """The one namespace that it changes. Every version number in it is that namespace's."""
    action: Action
    summary: str = ""
    """What an extension, a rename or a drop changed, in words."""
    base: int | None = Field(None, ge=0)
    """The version that is changed; by default, the one before."""
    remove: Sequence[str] = ()
    add: Sequence[Task] = ()
    """One whose name is taken goes in that task's place."""
    families: Sequence[Family] = ()
    """Each replaces the family with its number. One with no members is dissolved."""
    delete: Sequence[File] = ()
    """Files that may go from now on. No later entry names them."""
    lose: Sequence[int] = ()
    """The versions that needed those files."""
    pin: int | None = Field(None, ge=0)
    """The version at which a `pin` holds the servers."""

    @property
    def owners(self) -> dict[str, str]:
        """For each file that it names, a task that needs the file."""
        return owners_of(self.add, self.families)

    def describe(self, version: int, lost: bool) -> HistoryRecord:
        """Return the record that users see, given the version that it made."""
        names = dict.fromkeys([*self.remove, *(task.name for task in self.add)])
        return {
            "version": version,
            "time": self.time.isoformat(timespec="seconds"),
            "action": self.action,
            "tasks": list(names),
            "summary": self.summary,
            "to": self.base if self.pin is None else self.pin,
            "lost": lost,
        }


def owners_of(tasks: Iterable[Task], families: Iterable[Family]) -> dict[str, str]:
    """For each file of these tasks and families, name a task that needs the file."""
    shared = {family.file: family.members[-1] for family in families if family.members}
    return shared | {file: task.name for task in tasks for file in sorted(task.files)}
