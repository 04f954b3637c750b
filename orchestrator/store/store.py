"""Opens, reads and extends a store."""

import hashlib
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from orchestrator.store.files import DamageError, Files, ahead, files_at
from orchestrator.store.log import Log, last_entry
from orchestrator.store.places import Location, Place
from orchestrator.store.records import Change, Manifest, Snapshot, Task
from workloads.base import Json
from workloads.errors import ExpertGateError
from workloads.settings import GateSettings

OWN_FOLDERS = ("files", "log", "lost+found")
"""These may be there before the store is: ours from a creation that was cut short."""


class Store:
    """Files are written first and named by a log entry last, so a change is all or nothing."""

    def __init__(self, location: Location) -> None:
        self.files = files_at(location)
        self.root: Place = self.files.root
        self.log = Log(self.files)
        self.manifest = self.log.manifest
        self._recent = Snapshot(self.log.versions[0], {})
        self._turn = threading.Lock()

    @staticmethod
    def exists(location: Location) -> bool:
        return last_entry(files_at(location)) is not None

    @classmethod
    def check_vacant(cls, location: Location) -> None:
        root = (files := files_at(location)).root
        if cls.exists(location):
            raise ExpertGateError(f"There is already a store at {root}. Name another with --store.")
        if len({name[:64] for name in files.list("files") if name[0] != "."}) > 2:
            raise ExpertGateError(
                f"{root} holds the files of a store that has lost its log. "
                "Restore log/ from a copy, or name another folder with --store."
            )
        others = [name for name in files.list("") if name[0] != "." and name not in OWN_FOLDERS]
        if others or (isinstance(root, Path) and root.is_file()):
            raise ExpertGateError(
                f"{root} is in use, and is not a store. Name a new or empty folder with --store."
            )

    @classmethod
    def create(
        cls, location: Location, workload: str, settings: Json, weights: bytes, gates: GateSettings
    ) -> Self:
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
        """Keep a file, and give the name by which to get it."""
        return _put(self.files, content)

    def get(self, name: str) -> bytes:
        try:
            content = self.files.read(file_key(name))
        except FileNotFoundError:
            with suppress(DamageError):
                self.snapshot()
            if name in self.log.deleted:
                raise ExpertGateError(
                    "`gc` has deleted a file of the version in use. Use a later version."
                ) from None
            raise DamageError(self.root, file_key(name), "is missing") from None
        if not name.startswith(hashlib.sha256(content).hexdigest()):
            raise DamageError(self.root, file_key(name), "does not match its checksum")
        return content

    def get_all(self, names: Iterable[str]) -> Iterator[bytes]:
        return ahead(self.get, names)

    def snapshot(self, at: int | None = None) -> Snapshot:
        """The ensemble at a version, by default the latest. Thread-safe."""
        with self._turn:
            if at is None or not 0 <= at < len(self.log.versions):
                self.log.catch_up(at)
            latest = len(self.log.changes)
            if at is not None and not 0 <= at <= latest:
                raise ExpertGateError(
                    f"The store has no version {at}. Give one from 0 to {latest}."
                )
            self._recent = self._replay(latest if at is None else at)
            return self._recent

    def history(self) -> list[Change]:
        """The change that made each version, from version 1."""
        self.snapshot()
        return list(self.log.changes)

    def check_kept(self, number: int) -> None:
        with suppress(DamageError):  # a later entry need not be sound for this version to be
            self.snapshot()
        self.snapshot(number)
        if number in self.log.lost:
            raise ExpertGateError(
                f"Version {number} was lost to `gc`. `expertgate history` shows which are left."
            )

    def commit(self, task: Task, replacing: Task | None = None) -> Snapshot:
        """Add a task whose files have been put."""

        def change(latest: Snapshot) -> Change:
            if task.files & self.log.deleted:
                raise ExpertGateError(
                    "This command stood still for so long that `gc` took it for dead, "
                    "and deleted its files. Run it again."
                )
            if replacing is None or task.name not in latest.tasks:
                latest.check_free(task.name)
                return Change(action="learn", add=[task])
            if latest.tasks[task.name] != replacing:
                raise ExpertGateError(
                    "Another command replaced this task in the meantime. "
                    "Look at `expertgate history`, and run this one again if you still want to."
                )
            return Change(action="replace", remove=[task.name], add=[task])

        return self._append(change)

    def remove(self, name: str) -> Snapshot:
        return self._append(lambda latest: Change(action="remove", remove=[latest.task(name).name]))

    def rollback(self, number: int) -> Snapshot:
        """Make a new version that equals an old one."""

        def change(latest: Snapshot) -> Change:
            self.check_kept(number)
            for name, task in self.snapshot(number).tasks.items():
                if latest.tasks.get(name) != task:
                    for file in task.files:
                        self.get(file)  # so that a sound version is not given up for a damaged one
            return Change(action="rollback", base=number)

        return self._append(change)

    def _append(self, change: Callable[[Snapshot], Change]) -> Snapshot:
        """Of two writers, the slower tries again on what the faster left."""
        while True:
            latest = self.snapshot()
            if self.log.append(latest.version, change(latest)):
                return self.snapshot(latest.version.number + 1)

    def _replay(self, wanted: int) -> Snapshot:
        """From the last snapshot if this one descends from it, or else from the start."""
        number, changes = wanted, []
        while number not in (0, self._recent.version.number):
            changes.append(change := self.log.changes[number - 1])
            number = number - 1 if change.base is None else change.base
        if number and not changes:
            return self._recent
        tasks = dict(self._recent.tasks) if number else {}
        for change in reversed(changes):
            for name in change.remove:
                tasks.pop(name, None)
            tasks.update((task.name, task) for task in change.add)
        return Snapshot(self.log.versions[wanted], tasks)


def file_key(name: str) -> str:
    return f"files/{name}.safetensors"


def _put(files: Files, content: bytes) -> str:
    name = f"{hashlib.sha256(content).hexdigest()}-{secrets.token_hex(8)}"
    files.create(file_key(name), content)
    return name
