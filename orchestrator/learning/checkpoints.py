"""Where a run of training has got to, kept where any node can take it up."""

import hashlib
import io
import time
import zipfile
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Self

import torch

from orchestrator.scratch import cache_bucket
from orchestrator.store.bucket import Bucket
from orchestrator.store.places import Place
from orchestrator.store.tensors import serialise
from workloads.base import Plan

FOLDER = "checkpoints"
ABANDONED = timedelta(days=7)
WORK_PER_SAVE = 30
"""Training goes on for this many times as long as the last save took, before the next."""


@dataclass
class Checkpoint:
    """One file, named for all that decides the run's outcome: only the same run finds it."""

    place: Place
    key: str
    _due: float = 0

    @classmethod
    def of(cls, store: Place, cache_digest: str, plan: Plan) -> Self:
        name = hashlib.sha256(f"{store} {cache_digest} {replace(plan, parent=None)}".encode())
        name.update(serialise(plan.parent.weights) if plan.parent else b"")
        return cls(cache_bucket() or store, f"{FOLDER}/{name.hexdigest()}.pt")

    def load(self) -> Any:
        """None if there is none, or if a power cut has spoiled it."""
        with suppress(FileNotFoundError, zipfile.BadZipFile):
            content = io.BytesIO(Bucket(self.place).read(self.key))
            if zipfile.ZipFile(content).testzip() is None:
                content.seek(0)
                return torch.load(content, map_location="cpu", weights_only=True)
        return None

    def offer(self, state: Any) -> None:
        """Save it, if a save is due."""
        if (start := time.monotonic()) >= self._due:
            torch.save(state, content := io.BytesIO())
            Bucket(self.place).write(self.key, content.getvalue())
            self._due = time.monotonic() + WORK_PER_SAVE * (time.monotonic() - start)

    def discard(self) -> None:
        """And any others that no one has come back for."""
        bucket = Bucket(self.place)
        for key, (_, written) in bucket.walk(FOLDER).items():
            if key == self.key or written < datetime.now(UTC) - ABANDONED:
                bucket.delete(key)


def digest_of(folder: Path) -> str:
    whole = hashlib.sha256()
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()
