"""The inbox: inputs that a server has kept for review, in a folder or a bucket.

Each namespace has a folder, in which an input is a few files that are named by its content's hash.
Every file is written whole, so any number of replicas and commands can share an inbox.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from enum import StrEnum
from functools import partial
from os import PathLike
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import ConfigDict, ValidationError

from orchestrator.data.paths import check_persistent
from orchestrator.schemas import RankedAnswer, Reason
from orchestrator.store.bucket import Bucket
from orchestrator.store.files import files_at, prefetch
from orchestrator.store.locations import FileInfo, Location, resolve
from orchestrator.store.store import Store
from workloads.base import Sample
from workloads.errors import ExpertGateError
from workloads.registry import find_workload
from workloads.settings import Settings
from workloads.spelling import option

MARKER = "_inbox"
"""Marks the place as an inbox, and holds the checksum of its store's first log entry."""
ID = "[0-9a-f]{32}"


class Part(StrEnum):
    """The suffixes of an input's files."""

    ENTRY = "entry"
    """Written last and deleted first, so the input is there while this is."""
    CONTENT = "input"
    DECISION = "decision"
    DISCARDED = "discarded"
    """All that is left of a discarded input, so that it is not kept again."""


KEY = re.compile(rf"[^/]+/({ID})\.({'|'.join(Part)})")


class Entry(Settings):
    """What the server knew of an input when it kept it."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    name: str
    reason: Reason
    answer: RankedAnswer | None
    features: bytes
    """The gate features in float16, so that grouping needs no backbone pass."""


class Decision(Settings):
    """What a reviewer has said of an input: its task and class, or else its group."""

    task: str | None = None
    label: str | None = None
    beside: Sequence[str] | None = None
    """The ids of some inputs whose group it belongs in, since groups have no lasting names."""


class Item(NamedTuple):
    """One input's files, as listed."""

    parts: frozenset[Part]
    size: int
    written: datetime
    """When the last of them was written."""

    @property
    def is_reviewed(self) -> bool:
        """Whether a person has labelled, moved or discarded it."""
        return bool(self.parts - {Part.ENTRY, Part.CONTENT})


def input_id(content: bytes) -> str:
    """Name an input by its content, so that a duplicate has the same name."""
    return hashlib.sha256(content).hexdigest()[:32]


def check_has_discovery(store: Store) -> None:
    """Raise unless the store's inputs can be grouped and labelled."""
    if not find_workload(name := store.manifest.workload).stray_distance:
        raise ExpertGateError(
            f"The {name} workload has no classes to discover or to label. "
            "Learn each new task from its own data.",
            "invalid_option",
        )


def is_inbox(place: object) -> bool:
    """Whether there is an inbox at this place."""
    return isinstance(place, str | PathLike) and MARKER in files_at(place).list("")


def prepare_inbox(place: Location, store: Store) -> None:
    """Make an inbox for a server of this store, or check the one that is there."""
    check_has_discovery(store)
    check_persistent(root := resolve(place))
    files, owner = files_at(root), store.log.origin.encode()
    names = [name for name in files.list("") if name[0] != "." and name != "lost+found"]
    if f"{root}/".startswith(f"{store.root}/"):
        fault = "is inside the store, which holds no inputs"
    elif MARKER in names:
        fault = "" if files.read(MARKER) == owner else "is the inbox of another store"
    elif names or (isinstance(root, Path) and root.is_file()):
        fault = "is in use, and is not an inbox"
    else:
        if isinstance(root, Path):
            root.mkdir(0o700, parents=True, exist_ok=True)
        Bucket(root).write(MARKER, owner)
        return
    if fault:
        raise ExpertGateError(
            f"{root} {fault}. Name a new or empty folder with {option('inbox')}.", "invalid_option"
        )


class Inbox:
    """One namespace's part of an inbox. It is thread-safe."""

    def __init__(self, bucket: Bucket, namespace: str) -> None:
        self._bucket, self.namespace = bucket, namespace
        # Two names that differ in case alone must not share a folder, on any file system.
        self._folder = re.sub("[A-Z]", lambda letter: f"+{letter[0].lower()}", namespace)

    @classmethod
    def open(cls, place: Location, namespace: str) -> Self:
        """Open an inbox that exists."""
        if not is_inbox(place):
            raise ExpertGateError(
                f"There is no inbox at {resolve(place)}. Name the place that the server was given, "
                "which must be a bucket or a path that every node mounts.",
                "invalid_option",
            )
        return cls(Bucket(resolve(place)), namespace)

    def in_namespace(self, namespace: str) -> Self:
        """Return another namespace's part."""
        return type(self)(self._bucket, namespace)

    def namespaces(self) -> list[str]:
        """List the namespaces that have a part."""
        folders = (name for name in self._bucket.list("") if name != MARKER and name[0] != ".")
        return [re.sub(r"\+(.)", lambda letter: letter[1].upper(), name) for name in folders]

    def items(self) -> dict[str, Item]:
        """List the inputs by id, oldest first, with what is left of discarded ones."""
        found: dict[str, dict[Part, FileInfo]] = defaultdict(dict)
        for key, info in self._bucket.walk(self._folder).items():
            if named := KEY.fullmatch(key):
                found[named[1]][Part(named[2])] = info
        items = {
            key: Item(
                frozenset(parts),
                sum(info.size for info in parts.values()),
                max(info.written for info in parts.values()),
            )
            for key, parts in found.items()
        }
        return dict(sorted(items.items(), key=lambda item: (item[1].written, item[0])))

    def having(self, *parts: Part) -> list[str]:
        """List the ids of the inputs that have all of these parts, oldest first."""
        return [key for key, item in self.items().items() if item.parts.issuperset(parts)]

    def read(self, key: str, part: Part) -> bytes | None:
        """Return one of an input's files, or None if it has none."""
        with suppress(FileNotFoundError):
            return self._bucket.read(self._key(key, part))
        return None

    def write(self, key: str, part: Part, content: bytes = b"") -> None:
        """Write one of an input's files."""
        self._bucket.write(self._key(key, part), content)

    def delete(self, key: str, parts: Iterable[Part] = Part) -> None:
        """Delete an input, or some of its files."""
        for part in sorted(parts, key=list(Part).index):
            self._bucket.delete(self._key(key, part))

    def entries(self, keys: Iterable[str]) -> dict[str, Entry]:
        """Read the entries of those of the inputs that are still there."""
        return self._parse(keys, Part.ENTRY, Entry)

    def decisions(self, keys: Iterable[str]) -> dict[str, Decision]:
        """Read the decisions of those of the inputs that have one."""
        return self._parse(keys, Part.DECISION, Decision)

    def samples(self) -> Iterator[Sample]:
        """Yield each input, named by its file."""
        for key in self.having(Part.ENTRY, Part.CONTENT):
            name = f"{self._bucket.root}/{self._key(key, Part.CONTENT)}"
            yield Sample(name, partial(self._content, key))

    def _content(self, key: str) -> bytes:
        if (content := self.read(key, Part.CONTENT)) is None:
            raise ExpertGateError("It has left the inbox.")
        return content

    def _parse[S: Settings](self, keys: Iterable[str], part: Part, model: type[S]) -> dict[str, S]:
        parsed = {}
        for key, content in prefetch(lambda key: (key, self.read(key, part)), keys):
            with suppress(ValidationError):  # gone, or emptied by a crash: nothing here is synced
                parsed[key] = model.model_validate_json(content or b"")
        return parsed

    def _key(self, key: str, part: Part) -> str:
        return f"{self._folder}/{key}.{part}"
