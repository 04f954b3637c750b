"""The commit log: numbered entries, each with a checksum that is chained to the one before."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.store.files import DamageError, Files, prefetch
from orchestrator.store.records import DEFAULT_NAMESPACE, FORMAT, Change, Manifest, Version
from workloads.errors import ExpertGateError
from workloads.spelling import command, option

OPENING = '{{\n  "checksum": "{}",'
OPENING_BYTES = len(OPENING.format(64 * "0"))


class Head(NamedTuple):
    """The end of the log."""

    entries: int
    checksum: str


@dataclass
class Timeline:
    """One namespace's part of the log."""

    versions: list[Version]
    changes: list[Change] = field(default_factory=list)
    """The change at index N made version N + 1."""
    lost: set[int] = field(default_factory=set)
    pinned: int | None = None
    """The version at which servers are held. A rollback does not change it."""

    @property
    def served(self) -> Version:
        """The version that servers should answer from: the pinned one, or the latest."""
        return self.versions[-1 if self.pinned is None else self.pinned]

    def add(self, change: Change, checksum: str) -> None:
        """Record the change that makes the next version."""
        if max(change.base or 0, change.pin or 0) >= len(self.versions):
            raise ValueError("it rests on itself")
        self.changes.append(change)
        self.versions.append(Version(len(self.versions), checksum, change.namespace))
        self.lost.update(change.lose)
        if change.action in ("pin", "unpin"):
            self.pinned = change.pin


class Log:
    """The entries of all namespaces that have been read so far. It is thread-safe."""

    def __init__(self, files: Files) -> None:
        self._files = files
        if (listed := last_entry(files)) is None:
            raise ExpertGateError(
                f"There is no store at {files.root}. Name one with {option('store')}, "
                f"or make one with {command('learn')}.",
                "store_not_found",
            )
        self._listed = listed
        self._lock = threading.Lock()
        self.head = Head(0, "")
        self.deleted: set[str] = set()
        self._parse_entry(self._read(_key(0)))
        self.origin = self.head.checksum
        """The checksum of entry 0, which identifies the store and its copies."""
        self._timelines: dict[str, Timeline] = {}

    @property
    def namespaces(self) -> list[str]:
        """The default namespace, and every other that has had a change."""
        return list(dict.fromkeys([DEFAULT_NAMESPACE, *self._timelines]))

    def timeline(self, namespace: str) -> Timeline:
        """Return a namespace's versions. Every namespace has a version 0, of no tasks."""
        return self._timelines.get(namespace) or Timeline([Version(0, self.origin, namespace)])

    @staticmethod
    def begin(files: Files, manifest: Manifest) -> bool:
        """Write entry 0. Returns False if another writer has done so first."""
        return bool(_write(files, Head(0, ""), manifest))

    def append(self, after: Head, change: Change) -> Head | None:
        """Write the next entry and return the new head, or None if another writer was first."""
        return _write(self._files, after, change)

    def catch_up(self, namespace: str = DEFAULT_NAMESPACE, wanted: int | None = None) -> None:
        """Read new entries, until the namespace has the version `wanted` or else to the end.

        The log is listed only on opening. After that, trying to read the next entry tells if there
        is one.
        """
        with self._lock, suppress(FileNotFoundError):
            listed = prefetch(self._read, map(_key, range(self.head.entries, self._listed + 1)))
            while wanted is None or not 0 <= wanted < len(self.timeline(namespace).versions):
                is_listed = self.head.entries <= self._listed
                self._parse_entry(
                    next(listed) if is_listed else self._files.read(_key(self.head.entries))
                )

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
        (timeline := self.timeline(change.namespace)).add(change, checksum)
        self._timelines[change.namespace] = timeline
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


def last_entry(files: Files) -> int | None:
    """Return the number of the log's last entry, or None if there is no log."""
    names = (name for name in files.list("log") if re.fullmatch(r"\d{8}\.(json|done)", name))
    return max((int(name[:8]) for name in names), default=None)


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
