"""Finds the files that are damaged after a replica has begun to serve them."""

import time
from collections.abc import Iterable

from orchestrator.store.files import DamageError
from orchestrator.store.locations import FileInfo
from orchestrator.store.records import DEFAULT_NAMESPACE
from orchestrator.store.store import Store, file_key
from orchestrator.store.versions import Snapshot
from workloads.errors import ExpertGateError

IDLE_PER_CHECK = 100
"""The pause between checks, as a multiple of the time that the last one took."""


class DamageMonitor:
    """Verifies a served file when its size or time changes, or when a read of it has failed."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._listed = store.files.walk()
        self._suspects: set[str] = set()
        self._due = 0.0
        self.faults: dict[str, str] = {}
        """A message for each damaged file that a served version needs, by its key."""

    def report(self, error: ExpertGateError) -> None:
        """Record an error from a request, if it is about a damaged file. Thread-safe."""
        if isinstance(error, DamageError) and error.key not in self.faults:
            self._suspects.add(error.key)
            self.faults = {error.key: str(error)} | self.faults

    def affects(self, snapshot: Snapshot) -> bool:
        """Whether a version needs any of the damaged files."""
        return bool(self.faults) and any(file_key(name) in self.faults for name in snapshot.owners)

    def check(self, served: Iterable[Snapshot]) -> None:
        """Bring `faults` up to date, if a check is due."""
        if (start := time.monotonic()) < self._due:
            return
        listed, faults = self._store.files.walk(), {}
        owners = {self._store.manifest.weights: ""}
        for snapshot in served:
            namespace = snapshot.version.namespace
            where = "" if namespace == DEFAULT_NAMESPACE else f" of the namespace {namespace!r}"
            owners |= {name: f"Task {task!r}{where}: " for name, task in snapshot.owners.items()}
        for name, owner in owners.items():
            if self._is_suspect(key := file_key(name), listed.get(key)):
                try:
                    self._store.get(name)
                    self._suspects.discard(key)
                except ExpertGateError as error:
                    self._suspects.add(key)
                    faults[key] = f"{owner}{error}"
        self._listed, self.faults = listed, faults
        self._due = start + IDLE_PER_CHECK * (time.monotonic() - start)

    def _is_suspect(self, key: str, now: FileInfo | None) -> bool:
        return key in self._suspects or now is None or now != self._listed.get(key, now)
