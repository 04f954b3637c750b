"""Opens, reads and extends a store."""

import hashlib
import json
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from orchestrator.store.bucket import Bucket
from orchestrator.store.disk import Disk
from orchestrator.store.places import Location, Place, resolve
from orchestrator.store.records import FORMAT, Change, Manifest, Snapshot, Task, Version
from workloads.base import Json
from workloads.batching import batched
from workloads.errors import ExpertGateError
from workloads.settings import GateSettings

OWN_FOLDERS = ("files", "log", "lost+found")
"""These may be there before the store is: ours from a creation that was cut short."""
READERS = 8

Files = Disk | Bucket


class Store:
    """Files are written first and named by a log entry last, so a change is all or nothing."""

    def __init__(self, location: Location) -> None:
        self._files = _files(location)
        self.root: Place = self._files.root
        if (listed := _last_entry(self._files)) is None:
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
        self._listed, self._recent = listed, Snapshot(self._versions[0], {})
        self._turn = threading.Lock()

    @staticmethod
    def exists(location: Location) -> bool:
        return _last_entry(_files(location)) is not None

    @classmethod
    def check_vacant(cls, location: Location) -> None:
        root = (files := _files(location)).root
        if cls.exists(location):
            raise ExpertGateError(f"There is already a store at {root}. Name another with --store.")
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
        files = _files(location)
        manifest = Manifest(
            time=datetime.now(UTC),
            workload=workload,
            settings=settings,
            weights=_put(files, weights),
            gates=gates,
        )
        if not _create(files, _entry_key(0), manifest.model_dump_json(indent=2).encode()):
            cls.check_vacant(location)
        return cls(location)

    def put(self, content: bytes) -> str:
        """Keep a file, and give the digest by which to get it."""
        return _put(self._files, content)

    def get(self, digest: str) -> bytes:
        content = self._read(_file_key(digest))
        if _digest(content) != digest:
            raise self._damaged(_file_key(digest), "does not match its checksum")
        return content

    def get_all(self, digests: Iterable[str]) -> Iterator[bytes]:
        return _ahead(self.get, digests)

    def snapshot(self, at: int | None = None) -> Snapshot:
        """The ensemble at a version, by default the latest. Thread-safe."""
        with self._turn:
            if at is None or not 0 <= at < len(self._versions):
                self._catch_up(at)
            latest = len(self._changes)
            if at is not None and not 0 <= at <= latest:
                raise ExpertGateError(
                    f"The store has no version {at}. Give one from 0 to {latest}."
                )
            self._recent = self._replay(latest if at is None else at)
            return self._recent

    def history(self) -> list[Change]:
        """The change that made each version, from version 1."""
        self.snapshot()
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
            if _create(self._files, _entry_key(number), entry):
                return self.snapshot(number)

    def _replay(self, wanted: int) -> Snapshot:
        """From the last snapshot if this one descends from it, or else from the start."""
        number, changes = wanted, []
        while number not in (0, self._recent.version.number):
            changes.append(change := self._changes[number - 1])
            number = number - 1 if change.base is None else change.base
        if number and not changes:
            return self._recent
        tasks = dict(self._recent.tasks) if number else {}
        for change in reversed(changes):
            for name in change.remove:
                tasks.pop(name, None)
            tasks.update((task.name, task) for task in change.add)
        return Snapshot(self._versions[wanted], tasks)

    def _catch_up(self, wanted: int | None) -> None:
        """The log was listed once, on opening. After that, one read tells if there is more."""
        last = min(wanted, self._listed) if wanted is not None and wanted >= 0 else self._listed
        for entry in _ahead(self._read, map(_entry_key, range(len(self._versions), last + 1))):
            self._take(entry)
        with suppress(FileNotFoundError):
            while len(self._changes) != wanted:
                self._take(self._files.read(_entry_key(len(self._versions))))

    def _take(self, entry: bytes) -> None:
        number = len(self._versions)
        try:
            change = Change.model_validate_json(entry)
            if change.base is not None and change.base >= number:
                raise ValueError("it rests on itself")
        except ValueError:
            raise self._damaged(_entry_key(number), "is damaged") from None
        self._changes.append(change)
        self._versions.append(Version(number, _digest(self._versions[-1].digest.encode() + entry)))

    def _read(self, key: str) -> bytes:
        try:
            return self._files.read(key)
        except FileNotFoundError:
            raise self._damaged(key, "is missing") from None

    def _damaged(self, key: str, fault: str) -> ExpertGateError:
        return ExpertGateError(
            f"The store's file {self.root}/{key} {fault}. Restore it from a copy."
        )


def _files(location: Location) -> Files:
    root = resolve(location)
    return Disk(root) if isinstance(root, Path) else Bucket(root)


def _last_entry(files: Files) -> int | None:
    names = (name for name in files.list("log") if re.fullmatch(r"\d{8}\.json", name))
    return max((int(name[:8]) for name in names), default=None)


def _ahead(read: Callable[[str], bytes], keys: Iterable[str]) -> Iterator[bytes]:
    """A few at once, since a bucket is far away."""
    with ThreadPoolExecutor(READERS) as pool:
        for batch in batched(keys, 4 * READERS):
            yield from pool.map(read, batch)


def _entry_key(number: int) -> str:
    return f"log/{number:08}.json"


def _file_key(digest: str) -> str:
    return f"files/{digest}.safetensors"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _put(files: Files, content: bytes) -> str:
    digest = _digest(content)
    _create(files, _file_key(digest), content)
    return digest


def _create(files: Files, key: str, content: bytes) -> bool:
    try:
        return files.create(key, content)
    except OSError as error:
        raise ExpertGateError(
            f"The store at {files.root} cannot be written ({error.strerror}). "
            "Check its permissions and its free space."
        ) from None
