"""Checkpoints of training, kept in the store so that any node, or a later command, can resume.

Ray Train's own checkpoints are not used: they would reach a bucket through a second client with its
own credentials, and a finished run's name resumes silently.
"""

import hashlib
import io
import json
import time
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Self

import torch

from orchestrator.data.scratch import cache_bucket, cache_root
from orchestrator.store.bucket import Bucket
from orchestrator.store.locations import PathOrUrl
from orchestrator.store.tensors import serialise
from workloads.base import Plan, SavedExpert, Trained
from workloads.errors import ExpertGateError

FOLDER = "checkpoints"
ABANDONED = timedelta(days=7)
WORK_PER_SAVE = 30
"""Training goes on for this many times as long as the last save took, before the next."""


@dataclass
class Checkpoint:
    """One file, named by a digest of the data and the plan, so that only the same run finds it."""

    location: PathOrUrl
    key: str
    _due: float = 0

    @classmethod
    def of(cls, store: PathOrUrl, cache_digest: str, *plans: Plan) -> Self:
        """Name the checkpoint for training on this cache by these plans."""
        name = hashlib.sha256(f"{store} {cache_digest}".encode())
        for plan in plans:
            name.update(f" {replace(plan, parent=None, family=None)}".encode())
            for start in (plan.parent, plan.family):
                name.update(serialise(start.weights) if start else b" ")
        return cls(cache_bucket() or store, f"{FOLDER}/{name.hexdigest()}.pt")

    def load(self) -> Any:
        """Return the saved state, or None if it is absent or corrupt."""
        with suppress(FileNotFoundError, ExpertGateError, zipfile.BadZipFile):
            content = io.BytesIO(Bucket(self.location).read(self.key))
            if zipfile.ZipFile(content).testzip() is None:
                content.seek(0)
                return torch.load(content, map_location="cpu", weights_only=True)
        return None

    def save(self, state: Any) -> None:
        """Write the state."""
        torch.save(state, content := io.BytesIO())
        Bucket(self.location).write(self.key, content.getvalue())

    def save_if_due(self, state: Any) -> None:
        """Write the state, unless saving would then take too much of the time."""
        if (start := time.monotonic()) >= self._due:
            self.save(state)
            self._due = time.monotonic() + WORK_PER_SAVE * (time.monotonic() - start)

    def discard(self) -> None:
        """Delete it, and any others that are abandoned. A failure is left for the next time."""
        with suppress(ExpertGateError, OSError):
            bucket = Bucket(self.location)
            for key, info in bucket.walk(FOLDER).items():
                if key == self.key or info.written < datetime.now(UTC) - ABANDONED:
                    bucket.delete(key)


class UncommittedExpert:
    """A trained expert whose commit failed, kept so that the same command need not train again.

    It goes where checkpoints do or, since the store may be what failed, into the local cache.
    """

    def __init__(self, store: PathOrUrl, cache_digest: str, plans: Sequence[Plan]) -> None:
        usual = Checkpoint.of(store, f"{cache_digest} trained", *plans)
        self._checkpoints = [usual, replace(usual, location=cache_root())]

    def load(self) -> tuple[int, Trained] | None:
        """Return the index of the winning plan and its expert, if an earlier run left them."""
        for checkpoint in self._checkpoints:
            if saved := checkpoint.load():
                best, details, fields = json.loads(saved["metadata"])
                expert = SavedExpert(saved["weights"], details)
                return best, Trained(expert, **fields, family_update=saved["family_update"])
        return None

    def save(self, best: int, trained: Trained) -> None:
        """Keep the index of the winning plan and its expert, in the first place that can be
        written.
        """
        fields = dict(vars(trained))
        expert, update = fields.pop("expert"), fields.pop("family_update")
        metadata = json.dumps([best, expert.details, fields], default=float)
        for checkpoint in self._checkpoints:
            with suppress(ExpertGateError, OSError):
                return checkpoint.save(
                    {"metadata": metadata, "weights": dict(expert.weights), "family_update": update}
                )
        return None

    def discard(self) -> None:
        """Delete it, once the expert is committed."""
        for checkpoint in self._checkpoints:
            checkpoint.discard()


def digest_of(folder: Path) -> str:
    """Hash the contents of every file in a cache folder."""
    whole = hashlib.sha256()
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()
