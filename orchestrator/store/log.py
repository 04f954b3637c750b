"""The commit log: numbered entries, each with a checksum that is chained to the one before."""

import hashlib
import json
import re
import threading
from contextlib import suppress

from orchestrator.store.files import DamageError, Files, prefetch
from orchestrator.store.log_snapshots import (
    SIZES,
    Head,
    LogSnapshot,
    merged,
    read_snapshots,
    write_snapshots,
)
from orchestrator.store.records import DEFAULT_NAMESPACE, FORMAT, Change, Manifest
from orchestrator.store.versions import Entry, Timeline, Version
from workloads.batching import batched
from workloads.errors import ExpertGateError
from workloads.spelling import command, option

OPENING = '{{\n  "checksum": "{}",'
OPENING_BYTES = len(OPENING.format(64 * "0"))


class Log:
    """The entries of all namespaces that have been read so far. It is thread-safe."""

    def __init__(self, files: Files, use_snapshots: bool = True) -> None:
        """Without snapshots, every entry is read and verified."""
        self._files = files
        if not has_log(files):
            raise ExpertGateError(
                f"There is no store at {files.root}. Name one with {option('store')}, "
                f"or make one with {command('learn')}.",
                "store_not_found",
            )
        self._lock = threading.RLock()
        self.head = Head(0, "")
        self.deleted: set[str] = set()
        self._parse_entry(self._read(_key(0)))
        self.origin = self.head.checksum
        """The checksum of entry 0, which identifies the store and its copies."""
        self._start, self._use_snapshots = self.head, use_snapshots
        self._listed: int | None = None
        self._snapshots: list[LogSnapshot] = []
        self._tail: list[tuple[str, Entry]] = []
        """The entries after the last snapshot, each with its namespace."""
        self._timelines: dict[str, Timeline] = {}
        self._namespaces = {DEFAULT_NAMESPACE: None}

    @property
    def namespaces(self) -> list[str]:
        """The default namespace, and every other that has had a change."""
        return list(self._namespaces)

    def timeline(self, namespace: str) -> Timeline:
        """Return a namespace's versions. Every namespace has a version 0, of no tasks."""
        if timeline := self._timelines.get(namespace):
            return timeline
        timeline = Timeline(Version(0, self.origin, namespace))
        if namespace not in self._namespaces:
            return timeline
        with self._lock:  # it has no entry in the tail, or it would have been made then
            for snapshot in self._snapshots:
                for entry in snapshot.entries(namespace):
                    timeline.add(entry)
            return self._timelines.setdefault(namespace, timeline) if timeline.entries else timeline

    @staticmethod
    def begin(files: Files, manifest: Manifest) -> bool:
        """Write entry 0. Returns False if another writer has done so first."""
        return bool(_write(files, Head(0, ""), manifest))

    def append(self, after: Head, change: Change) -> Head | None:
        """Write the next entry and return the new head, or None if another writer was first."""
        if head := _write(self._files, after, change):
            with suppress(ExpertGateError, OSError):  # the change has been made either way
                self._write_snapshots()
        return head

    def catch_up(self, namespace: str = DEFAULT_NAMESPACE, wanted: int | None = None) -> None:
        """Read new entries, until the namespace has the version `wanted` or else to the end.

        The log is listed only the first time. After that, trying to read the next entry tells if
        there is one.
        """
        with self._lock, suppress(FileNotFoundError):
            if self._listed is None:
                self._read_snapshots()
                self._listed = _last_entry(self._files, self.head.entries - 1) or 0
            listed = prefetch(self._read, map(_key, range(self.head.entries, self._listed + 1)))
            while wanted is None or not self.timeline(namespace).has(wanted):
                is_listed = self.head.entries <= self._listed
                self._parse_entry(
                    next(listed) if is_listed else self._files.read(_key(self.head.entries))
                )

    def _read_snapshots(self) -> None:
        """Checksums are chained, so if the last snapshot ends as the log does, all are of it."""
        snapshots = read_snapshots(self._files, self._start) if self._use_snapshots else []
        while snapshots and not self._has_entry(snapshots[-1].end):
            snapshots.pop()
        self._snapshots = snapshots
        for snapshot in snapshots:
            self.head = snapshot.end
            self.deleted.update(snapshot.deleted)
            self._namespaces = self._namespaces | dict.fromkeys(snapshot.namespaces)

    def _has_entry(self, end: Head) -> bool:
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            fields = json.loads(self._files.read(_key(end.entries - 1)))
            return bool(fields["checksum"] == end.checksum and fields.get("format", 1) <= FORMAT)
        return False

    def _write_snapshots(self) -> None:
        with self._lock:
            whole = len(self._tail) - len(self._tail) % SIZES[0]
            snapshots = self._snapshots
            for entries in batched(self._tail[:whole], SIZES[0]):
                start = snapshots[-1].end if snapshots else self._start
                end = Head(start.entries + len(entries), entries[-1][1].checksum)
                snapshots = merged([*snapshots, LogSnapshot.of(start, end, entries)])
            if new := [each for each in snapshots if each not in self._snapshots]:
                write_snapshots(self._files, new)
                self._snapshots, self._tail = snapshots, self._tail[whole:]

    def _parse_entry(self, entry: bytes) -> None:
        number, previous = self.head
        checksum = _checksum(previous, entry[OPENING_BYTES:])
        try:
            fields = json.loads(entry)
            is_intact = fields.pop("checksum", None) == checksum
            if is_intact or not number:  # a newer store may be checksummed in another way
                self._check_format(fields.get("format", FORMAT))
            if not is_intact:
                raise ValueError("the checksum differs")
            if number:
                self._add_change(Change.model_validate(fields), checksum)
            else:
                self.manifest = Manifest.model_validate(fields)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise DamageError(self._files.root, _key(number), "is damaged") from None
        self.head = Head(number + 1, checksum)

    def _add_change(self, change: Change, checksum: str) -> None:
        (timeline := self.timeline(change.namespace)).add(entry := Entry.of(change, checksum))
        self._timelines[change.namespace] = timeline
        self._namespaces.setdefault(change.namespace)
        self._tail.append((change.namespace, entry))
        self.deleted.update(change.delete)

    def _check_format(self, found: int) -> None:
        if found > FORMAT:
            raise ExpertGateError(
                f"The store at {self._files.root} has format {found}, and this version of "
                f"Expert Gate reads up to format {FORMAT}. Upgrade Expert Gate.",
                "storage_error",
            )

    def _read(self, key: str) -> bytes:
        try:
            return self._files.read(key)
        except FileNotFoundError:
            raise DamageError(self._files.root, key, "is missing") from None


def has_log(files: Files) -> bool:
    """Whether there is any entry. Only a log that has lost its first is listed."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return files.read(_key(0)) is not None
    return _last_entry(files) is not None


def _last_entry(files: Files, after: int | None = None) -> int | None:
    names = files.list_after("log", "" if after is None else f"{after:08}")
    numbers = (int(name[:8]) for name in names if re.fullmatch(r"\d{8}\.(json|done)", name))
    return max(numbers, default=None)


def _write(files: Files, after: Head, record: Manifest | Change) -> Head | None:
    rest = record.model_dump_json(indent=2).encode().removeprefix(b"{")
    checksum = _checksum(after.checksum, rest)
    if not files.create(_key(after.entries), OPENING.format(checksum).encode() + rest):
        return None
    # Without this mark, a store that lost its last entry would pass for the version before.
    with suppress(ExpertGateError):  # the change has been made either way
        files.create(_key(after.entries, "done"), b"")
    return Head(after.entries + 1, checksum)


def _checksum(previous: str, rest: bytes) -> str:
    return hashlib.sha256(previous.encode() + rest).hexdigest()


def _key(number: int, suffix: str = "json") -> str:
    return f"log/{number:08}.{suffix}"
