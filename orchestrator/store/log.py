"""The commit log: numbered entries, each with a checksum that is chained to the one before."""

import hashlib
import json
import re
from contextlib import suppress

from orchestrator.store.files import DamageError, Files, prefetch
from orchestrator.store.records import FORMAT, Change, Manifest, Version
from workloads.errors import ExpertGateError
from workloads.spelling import command, option

OPENING = '{{\n  "checksum": "{}",'
OPENING_BYTES = len(OPENING.format(64 * "0"))


class Log:
    """The entries that have been read so far. It is not thread-safe."""

    def __init__(self, files: Files) -> None:
        self._files = files
        if (listed := last_entry(files)) is None:
            raise ExpertGateError(
                f"There is no store at {files.root}. Name one with {option('store')}, "
                f"or make one with {command('learn')}.",
                "store_not_found",
            )
        self._listed = listed
        self.versions: list[Version] = []
        self.changes: list[Change] = []
        """The change at index N made version N + 1."""
        self.deleted: set[str] = set()
        self.lost: set[int] = set()
        self.pinned: int | None = None
        """The version at which servers are held. A rollback does not change it."""
        self._parse_entry(self._read(_key(0)))

    @staticmethod
    def begin(files: Files, manifest: Manifest) -> bool:
        """Write entry 0. Returns False if another writer has done so first."""
        return _write(files, 0, "", manifest)

    def append(self, after: Version, change: Change) -> bool:
        """Write the entry that follows a version. Returns False if another writer has done so
        first.
        """
        return _write(self._files, after.number + 1, after.checksum, change)

    def catch_up(self, wanted: int | None = None) -> None:
        """Read new entries, up to the version `wanted` or else to the end.

        The log is listed only on opening. After that, trying to read the next entry tells if there
        is one.
        """
        last = min(wanted, self._listed) if wanted is not None and wanted >= 0 else self._listed
        for entry in prefetch(self._read, map(_key, range(len(self.versions), last + 1))):
            self._parse_entry(entry)
        with suppress(FileNotFoundError):
            while len(self.changes) != wanted:
                self._parse_entry(self._files.read(_key(len(self.versions))))

    def _parse_entry(self, entry: bytes) -> None:
        number = len(self.versions)
        checksum = _checksum(self.versions[-1].checksum if number else "", entry[OPENING_BYTES:])
        try:
            fields = json.loads(entry)
            is_intact = fields.pop("checksum", None) == checksum
            if is_intact or not number:  # a newer store may be checksummed in another way
                self._check_format(fields.get("format", FORMAT))
            if not is_intact:
                raise ValueError("the checksum differs")
            if number:
                self._add_change(Change.model_validate(fields))
            else:
                self.manifest = Manifest.model_validate(fields)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise DamageError(self._files.root, _key(number), "is damaged") from None
        self.versions.append(Version(number, checksum))

    def _add_change(self, change: Change) -> None:
        if change.base is not None and change.base >= len(self.versions):
            raise ValueError("it rests on itself")
        self.changes.append(change)
        self.deleted.update(change.delete)
        self.lost.update(change.lose)
        if change.action in ("pin", "unpin"):
            self.pinned = change.pin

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


def _write(files: Files, number: int, previous: str, record: Manifest | Change) -> bool:
    rest = record.model_dump_json(indent=2).encode().removeprefix(b"{")
    if not files.create(_key(number), OPENING.format(_checksum(previous, rest)).encode() + rest):
        return False
    # Without this mark, a store that lost its last entry would pass for the version before.
    with suppress(ExpertGateError):  # the change has been made either way
        files.create(_key(number, "done"), b"")
    return True


def _checksum(previous: str, rest: bytes) -> str:
    return hashlib.sha256(previous.encode() + rest).hexdigest()


def _key(number: int, suffix: str = "json") -> str:
    return f"log/{number:08}.{suffix}"
