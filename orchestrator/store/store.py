"""Opens, reads and extends a store."""

import hashlib
import json
import os
import re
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
        tasks = {task.name: task for change in self._changes[:number] for task in change.add}
        return Snapshot(self._versions[number], tasks)

    def commit(self, task: Task) -> Snapshot:
        """Add a task whose files have been put. Of two writers, the slower tries again."""
        change = Change(time=datetime.now(UTC), action="learn", add=[task])
        while True:
            latest = self.snapshot()
            latest.check_free(task.name)
            number = latest.version.number + 1
            if _create(self._disk, _entry_key(number), change.model_dump_json(indent=2).encode()):
                return self.snapshot(number)

    def _catch_up(self, wanted: int | None) -> None:
        last = max(_entry_numbers(self._disk), default=0)
        if wanted is not None and 0 <= wanted < last:
            last = wanted
        for number in range(len(self._versions), last + 1):
            entry = self._read(_entry_key(number))
            try:
                self._changes.append(Change.model_validate_json(entry))
            except ValueError:
                raise self._damaged(_entry_key(number), "is damaged") from None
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
