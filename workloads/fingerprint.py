"""Digests that detect whether a task's data has changed since it was learned."""

import hashlib
import json
from os import PathLike
from pathlib import Path

from workloads.base import Data
from workloads.reading.files import walk


class Fingerprint:
    """An order-independent digest of a set of samples. No single sample can be read from it."""

    def __init__(self) -> None:
        self._total = 0

    def add(self, content: Path | bytes, *metadata: object) -> None:
        """Add one sample's file or bytes, with any metadata that matters, such as its label."""
        digest = _digest(content)
        digest.update(json.dumps(metadata).encode())
        self._total += int.from_bytes(digest.digest())

    def __str__(self) -> str:
        return hashlib.sha256(str(self._total).encode()).hexdigest()[:32]


def sample_fingerprint(content: Path | bytes) -> int:
    """Return the first 64 bits of the SHA-256 of a sample's file or bytes, as a signed integer."""
    return int.from_bytes(_digest(content).digest()[:8], signed=True)


def fingerprint_files(data: Data) -> str | None:
    """Hash the files at the data's path, and its column roles. Return None if it has no path."""
    if not isinstance(data.source, str | PathLike):
        return None
    if not (root := Path(data.source).expanduser()).exists():
        return None
    fingerprint = Fingerprint()
    for path in filter(Path.is_file, walk(root) if root.is_dir() else [root]):
        fingerprint.add(path, str(path.relative_to(root)), sorted(data.columns.items()))
    return str(fingerprint)


def _digest(content: Path | bytes) -> "hashlib._Hash":
    if isinstance(content, Path):
        with content.open("rb") as file:
            return hashlib.file_digest(file, "sha256")
    return hashlib.sha256(content)
