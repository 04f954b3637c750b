"""Opens, reads and extends a store."""

import copy
import hashlib
import logging
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from orchestrator.schemas import Action, HistoryRecord
from orchestrator.store.files import DamageError, Files, files_at, prefetch
from orchestrator.store.locations import Location, PathOrUrl
from orchestrator.store.log import Log, has_log
from orchestrator.store.records import DEFAULT_NAMESPACE, Change, Family, Manifest, Task, owners_of
from orchestrator.store.versions import Snapshot, Timeline, Version
from workloads.base import Json
from workloads.errors import ExpertGateError
from workloads.settings import GateSettings
from workloads.spelling import command, option

log = logging.getLogger(__name__)

OWN_FOLDERS = ("files", "log", "lost+found")
"""These may be in a folder that is otherwise empty, as after a creation that was cut short."""


class Store:
    """An open store, as one namespace sees it.

    A change is atomic: files are written first, and its log entry last.
    """

    def __init__(
        self, location: Location, namespace: str = DEFAULT_NAMESPACE, use_snapshots: bool = True
    ) -> None:
        self.files = files_at(location)
        self.root: PathOrUrl = self.files.root
        self.log = Log(self.files, use_snapshots)
        self.manifest = self.log.manifest
        self.namespace = namespace
        self._recent: dict[str, Snapshot] = {}
        self._lock = threading.Lock()

    def in_namespace(self, namespace: str) -> Self:
        """Return the same open store, as another namespace sees it."""
        other = copy.copy(self)
        other.namespace = namespace
        return other

    @property
    def timeline(self) -> Timeline:
        """The namespace's versions, as far as the log has been read."""
        return self.log.timeline(self.namespace)

    @staticmethod
    def exists(location: Location) -> bool:
        """Whether there is a store at this location."""
        return has_log(files_at(location))

    @classmethod
    def check_vacant(cls, location: Location) -> None:
        """Raise unless a store can be created at this location."""
        root = (files := files_at(location)).root
        if cls.exists(location):
            raise ExpertGateError(
                f"There is already a store at {root}. Name another with {option('store')}.",
                "already_exists",
            )
        checksums = {name.partition("-")[0] for name in files.list("files") if name[0] != "."}
        # Creations that failed or raced leave a backbone or two. With a task there are more.
        if len(checksums) > 2:
            raise ExpertGateError(
                f"{root} holds the files of a store that has lost its log. "
                f"Restore log/ from a copy, or name another folder with {option('store')}.",
                "damaged_file",
            )
        others = [name for name in files.list("") if name[0] != "." and name not in OWN_FOLDERS]
        if others or (isinstance(root, Path) and root.is_file()):
            raise ExpertGateError(
                f"{root} is in use, and is not a store. "
                f"Name a new or empty folder with {option('store')}.",
                "already_exists",
            )

    @classmethod
    def create(
        cls, location: Location, workload: str, settings: Json, weights: bytes, gates: GateSettings
    ) -> Self:
        """Create a store of no tasks. Of two that race to create one, the loser gets an error."""
        cls.check_vacant(location)
        files = files_at(location)
        manifest = Manifest(
            time=datetime.now(UTC),
            workload=workload,
            settings=settings,
            weights=_put(files, weights),
            gates=gates,
        )
        if not Log.begin(files, manifest):
            files.delete(file_key(manifest.weights))  # another command has made the store
            cls.check_vacant(location)
        return cls(location)

    def put(self, content: bytes) -> str:
        """Write a file, and return its name."""
        return _put(self.files, content)

    def get(self, name: str) -> bytes:
        """Read a file and verify its checksum, or raise DamageError."""
        try:
            content = self.files.read(file_key(name))
        except FileNotFoundError:
            with suppress(DamageError):
                self.log.catch_up()
            if name in self.log.deleted:
                raise ExpertGateError(
                    "`gc` has deleted a file of the version in use. Use a later version.",
                    "version_not_found",
                ) from None
            raise DamageError(self.root, file_key(name), "is missing") from None
        if not name.startswith(hashlib.sha256(content).hexdigest()):
            raise DamageError(self.root, file_key(name), "does not match its checksum")
        return content

    def get_all(self, names: Iterable[str]) -> Iterator[bytes]:
        """`get` each file in order, several at once."""
        return prefetch(self.get, names)

    def version(self, at: int | None = None) -> Version:
        """Identify a version, by default the latest, reading the log as far as need be."""
        if not self.timeline.has(at):
            self.log.catch_up(self.namespace, at)
        latest = self.timeline.latest
        if at is not None and not self.timeline.has(at):
            raise ExpertGateError(
                f"{latest.owner} has no version {at}. Give one from 0 to {latest.number}.",
                "version_not_found",
            )
        return latest if at is None else self.timeline.version(at)

    def snapshot(self, at: int | None = None) -> Snapshot:
        """Return the ensemble at a version, by default the latest. Thread-safe."""
        number = self.version(at).number
        with self._lock:
            snapshot = self.timeline.replay(number, self._recent.get(self.namespace))
            self._recent[self.namespace] = snapshot
        return snapshot

    def history(self) -> list[Change]:
        """Return the change that made each version, from version 1."""
        self.log.catch_up()
        return self.timeline.changes

    def describe_change(self, number: int) -> HistoryRecord:
        """Return the record of the change that made a version."""
        timeline = self.timeline
        return timeline.entries[number - 1].change.describe(number, lost=number in timeline.lost)

    def check_not_collected(self, number: int) -> None:
        """Raise unless this version exists and still has its files."""
        with suppress(DamageError):  # a later entry need not be intact for this version to be
            self.log.catch_up()
        self.version(number)
        if number in self.timeline.lost:
            raise ExpertGateError(
                f"Version {number} was lost to `gc`. {command('history')} shows which are left.",
                "version_not_found",
            )

    def commit(self, task: Task, replacing: Task | None = None) -> Snapshot:
        """Add a task whose files have been `put`, in place of `replacing` if that is given."""
        return self._append(lambda latest: self._addition(latest, task, replacing, None))

    def commit_after(
        self, seen: Snapshot, task: Task, replacing: Task | None, family: Family | None
    ) -> Snapshot | None:
        """Commit a task, with the family that it joins, only if `seen` is still the latest version.

        A family's file rests on its other members and its last weights, so it cannot be moved onto
        a later version as a task can. Returns None if there is a later one.
        """
        if (latest := self.snapshot()).version != seen.version:
            return None
        return self._try_append(latest, self._addition(latest, task, replacing, family))

    def amend(
        self, seen: Snapshot, task: Task, family: Family | None, action: Action, summary: str
    ) -> Snapshot | None:
        """Put a changed task and its family in place, or return None if `seen` is out of date."""
        change = Change(
            action=action, summary=summary, add=[task], families=[family] if family else []
        )
        return self._try_append(seen, change)

    def remove(self, name: str) -> Snapshot:
        """Make a new version without this task. The rest of its family keeps the shared file."""
        return self._append(
            lambda latest: Change(
                action="remove", remove=[latest.task(name).name], families=_left_by(latest, name)
            )
        )

    def rollback(self, number: int) -> Snapshot:
        """Make a new version that equals an old one."""

        def change(latest: Snapshot) -> Change:
            self._check_intact(number, latest)
            return Change(action="rollback", base=number)

        return self._append(change)

    def pin(self, number: int) -> Snapshot:
        """Hold the namespace at a version, in every server."""

        def change(latest: Snapshot) -> Change:
            self._check_intact(number, latest)
            return Change(action="pin", pin=number)

        return self._append(change)

    def unpin(self) -> Snapshot:
        """Let servers follow the latest version again."""
        return self._append(lambda _: Change(action="unpin"))

    def _check_intact(self, number: int, latest: Snapshot) -> None:
        """Read an old version's files, so that an intact one is not given up for a damaged one."""
        self.check_not_collected(number)
        old = self.snapshot(number)
        families = set(old.families.values()) - set(latest.families.values())
        for file in owners_of(old.changed_since(latest), families):
            self.get(file)

    def _addition(
        self, latest: Snapshot, task: Task, replacing: Task | None, family: Family | None
    ) -> Change:
        joined = [family] if family else []
        if replacing is None or task.name not in latest.tasks:
            latest.check_free(task.name)
            return Change(action="learn", add=[task], families=joined)
        latest.check_unchanged(replacing)
        families = {each.number: each for each in [*_left_by(latest, task.name), *joined]}
        return Change(
            action="replace", remove=[task.name], add=[task], families=[*families.values()]
        )

    def _append(self, change: Callable[[Snapshot], Change]) -> Snapshot:
        """Commit a change to the latest version. If another writer gets there first, try again."""
        while True:
            latest = self.snapshot()
            if made := self._try_append(latest, change(latest)):
                return made

    def _try_append(self, seen: Snapshot, change: Change) -> Snapshot | None:
        """Commit a change unless this namespace has moved on. Others' changes do not matter."""
        change = change.model_copy(update={"namespace": self.namespace})
        while True:
            self.log.catch_up()
            head = self.log.head
            if self.timeline.latest != seen.version:
                return None
            if change.owners.keys() & self.log.deleted:
                raise ExpertGateError(
                    "This command was paused for over a day, and `gc` has deleted its "
                    "uncommitted files. Run it again.",
                    "conflict",
                )
            if self.log.append(head, change):
                log.info("Committed version %d: %s", seen.version.number + 1, change.action)
                return self.snapshot(seen.version.number + 1)


def file_key(name: str) -> str:
    """Return a file's path inside the store."""
    return f"files/{name}.safetensors"


def _left_by(latest: Snapshot, task: str) -> list[Family]:
    """Return a task's family without it, if it has one."""
    return [latest.family_of[task].without(task)] if task in latest.family_of else []


def _put(files: Files, content: bytes) -> str:
    name = f"{hashlib.sha256(content).hexdigest()}-{secrets.token_hex(8)}"
    files.create(file_key(name), content)
    return name
