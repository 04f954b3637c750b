"""Where a run of training has got to, kept where any node can take it up."""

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

from orchestrator.scratch import cache_bucket, cache_root
from orchestrator.store.bucket import Bucket
from orchestrator.store.places import Place
from orchestrator.store.tensors import serialise
from workloads.base import Plan, SavedExpert, Trained
from workloads.errors import ExpertGateError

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
    def of(cls, store: Place, cache_digest: str, *plans: Plan) -> Self:
        name = hashlib.sha256(f"{store} {cache_digest}".encode())
        for plan in plans:
            name.update(f" {replace(plan, parent=None)}".encode())
            name.update(serialise(plan.parent.weights) if plan.parent else b"")
        return cls(cache_bucket() or store, f"{FOLDER}/{name.hexdigest()}.pt")

    def load(self) -> Any:
        """None if there is none that can be read. A power cut may have spoiled it."""
        with suppress(FileNotFoundError, ExpertGateError, zipfile.BadZipFile):
            content = io.BytesIO(Bucket(self.place).read(self.key))
            if zipfile.ZipFile(content).testzip() is None:
                content.seek(0)
                return torch.load(content, map_location="cpu", weights_only=True)
        return None

    def save(self, state: Any) -> None:
        torch.save(state, content := io.BytesIO())
        Bucket(self.place).write(self.key, content.getvalue())

    def offer(self, state: Any) -> None:
        """Save it, if a save is due."""
        if (start := time.monotonic()) >= self._due:
            self.save(state)
            self._due = time.monotonic() + WORK_PER_SAVE * (time.monotonic() - start)

    def discard(self) -> None:
        """And any others that no one has come back for. What cannot go now goes next time."""
        with suppress(ExpertGateError, OSError):
            bucket = Bucket(self.place)
            for key, (_, written) in bucket.walk(FOLDER).items():
                if key == self.key or written < datetime.now(UTC) - ABANDONED:
                    bucket.delete(key)


class Uncommitted:
    """A trained expert whose commit failed, kept so that the same command need not train again.

    It goes where checkpoints do or, since the store may be what failed, into the local cache.
    """

    def __init__(self, store: Place, cache_digest: str, plans: Sequence[Plan]) -> None:
        usual = Checkpoint.of(store, f"{cache_digest} trained", *plans)
        self._places = [usual, replace(usual, place=cache_root())]

    def load(self) -> tuple[int, Trained] | None:
        """The expert, after the index of the plan that made it."""
        for place in self._places:
            if saved := place.load():
                best, details, fields = json.loads(saved["account"])
                return best, Trained(SavedExpert(saved["weights"], details), **fields)
        return None

    def save(self, best: int, trained: Trained) -> None:
        fields = {name: value for name, value in vars(trained).items() if name != "expert"}
        account = json.dumps([best, trained.expert.details, fields], default=float)
        for place in self._places:
            with suppress(ExpertGateError, OSError):
                return place.save({"account": account, "weights": dict(trained.expert.weights)})
        return None

    def discard(self) -> None:
        for place in self._places:
            place.discard()


def digest_of(folder: Path) -> str:
    whole = hashlib.sha256()
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()
