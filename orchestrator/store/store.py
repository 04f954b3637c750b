"""Opens, reads and extends a store."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from orchestrator.store.disk import Disk
from orchestrator.store.records import FORMAT, Change, Manifest, Snapshot, Task, Version
from workloads.base import Json
from workloads.errors import ExpertGateError
from workloads.settings import GateSettings

Location = str | os.PathLike[str]


class Store:
    """Files are written first and named by a log entry last, so a change is all or nothing."""

    def __init__(self, location: Location) -> None:
        self.root = _root(location)
        self._disk = Disk(self.root)
        if not self.exists(location):
            raise ExpertGateError(
                f"There is no store at {self.root}. Name one with --store, "
                "or make one with `expertgate learn DATA`."
            )
        entry = self._read(_entry_key(0))
        try:
            if (found := json.loads(entry)["format"]) > FORMAT:
                raise ExpertGateError(
                    f"The store at {self.root} has format {found}, and this version of Expert Gate "
                    f"reads up to format {FORMAT}. Upgrade Expert Gate."
                )
            self.manifest = Manifest.model_validate_json(entry)
        except (ValueError, KeyError, TypeError):
            raise self._damaged(_entry_key(0), "is damaged") from None
        self._versions = [Version(0, _digest(entry))]
        self._changes: list[Change] = []

    @staticmethod
    def exists(location: Location) -> bool:
        return bool(_entry_numbers(Disk(_root(location))))

    @classmethod
    def check_vacant(cls, location: Location) -> None:
        root = _root(location)
        if cls.exists(location):
            raise ExpertGateError(f"There is already a store at {root}. Name another with --store.")
        # Our own folders may be left from a creation that was cut short.
        if root.is_file() or any(
            path.name not in ("files", "log", "lost+found") for path in root.glob("[!.]*")
        ):
            raise ExpertGateError(
                f"{root} is in use, and is not a store. Name a new or empty folder with --store."
            )

    @classmethod
    def create(
        cls, location: Location, workload: str, settings: Json, weights: bytes, gates: GateSettings
    ) -> Self:
        cls.check_vacant(location)
        disk = Disk(_root(location))
        manifest = Manifest(
            time=datetime.now(UTC),
            workload=workload,
            settings=settings,
            weights=_put(disk, weights),
            gates=gates,
        )
        if not _create(disk, _entry_key(0), manifest.model_dump_json(indent=2).encode()):
            cls.check_vacant(location)
        return cls(location)

    def put(self, content: bytes) -> str:
        """Keep a file, and give the digest by which to get it."""
        return _put(self._disk, content)

    def get(self, digest: str) -> bytes:
        content = self._read(_file_key(digest))
        if _digest(content) != digest:
            raise self._damaged(_file_key(digest), "does not match its checksum")
        return content

    def snapshot(self, at: int | None = None) -> Snapshot:
        """The ensemble at a version, by default the latest."""
        if at is None or not 0 <= at < len(self._versions):
            self._catch_up(at)
        latest = len(self._changes)
        if at is not None and not 0 <= at <= latest:
            raise ExpertGateError(f"The store has no version {at}. Give one from 0 to {latest}.")
        number = latest if at is None else at
        tasks: dict[str, Task] = {}
        for change in reversed(list(self._lineage(number))):
            for name in change.remove:
                tasks.pop(name, None)
            tasks.update((task.name, task) for task in change.add)
        return Snapshot(self._versions[number], tasks)

    def history(self) -> list[Change]:
        """The change that made each version, from version 1."""
        self._catch_up(None)
        return list(self._changes)

    def commit(self, task: Task, replacing: Task | None = None) -> Snapshot:
        """Add a task whose files have been put."""

        def change(latest: Snapshot) -> Change:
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
        self.snapshot(number)
        return self._append(lambda _: Change(action="rollback", base=number))

    def _append(self, change: Callable[[Snapshot], Change]) -> Snapshot:
        """Of two writers, the slower tries again on what the faster left."""
        while True:
            latest = self.snapshot()
            number = latest.version.number + 1
            entry = change(latest).model_dump_json(indent=2).encode()
            if _create(self._disk, _entry_key(number), entry):
                return self.snapshot(number)

    def _lineage(self, number: int) -> Iterator[Change]:
        """The changes that a version is made of, the last first."""
        while number > 0:
            yield (change := self._changes[number - 1])
            number = number - 1 if change.base is None else change.base

    def _catch_up(self, wanted: int | None) -> None:
        last = max(_entry_numbers(self._disk), default=0)
        if wanted is not None and 0 <= wanted < last:
            last = wanted
        for number in range(len(self._versions), last + 1):
            entry = self._read(_entry_key(number))
            try:
                change = Change.model_validate_json(entry)
                if change.base is not None and change.base >= number:
                    raise ValueError("it rests on itself")
            except ValueError:
                raise self._damaged(_entry_key(number), "is damaged") from None
            self._changes.append(change)
            self._versions.append(
                Version(number, _digest(self._versions[-1].digest.encode() + entry))
            )

    def _read(self, key: str) -> bytes:
        try:
            return self._disk.read(key)
        except FileNotFoundError:
            raise self._damaged(key, "is missing") from None

    def _damaged(self, key: str, fault: str) -> ExpertGateError:
        return ExpertGateError(
            f"The store's file {self.root / key} {fault}. Restore it from a copy."
        )


def _root(location: Location) -> Path:
    if "://" in os.fspath(location):
        raise ExpertGateError(f"{location} is not a folder. Keep the store on a disk or a mount.")
    return Path(location).expanduser().resolve()


def _entry_numbers(disk: Disk) -> list[int]:
    return [int(name[:8]) for name in disk.list("log") if re.fullmatch(r"\d{8}\.json", name)]


def _entry_key(number: int) -> str:
    return f"log/{number:08}.json"


def _file_key(digest: str) -> str:
    return f"files/{digest}.safetensors"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _put(disk: Disk, content: bytes) -> str:
    digest = _digest(content)
    _create(disk, _file_key(digest), content)
    return digest


def _create(disk: Disk, key: str, content: bytes) -> bool:
    try:
        return disk.create(key, content)
    except OSError as error:
        raise ExpertGateError(
            f"The store at {disk.root} cannot be written ({error.strerror}). "
            "Check its permissions and its free space."
        ) from None
