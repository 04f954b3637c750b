"""A share of a store's gates, in this process."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from weakref import WeakValueDictionary

import safetensors.torch
from torch import Tensor

from orchestrator.gating.gate import KINDS
from orchestrator.gating.holding import Gate, Holding
from orchestrator.gating.routing import Score
from orchestrator.gating.share import WHOLE, Share
from orchestrator.gating.stack import GateStack
from orchestrator.store.places import Place
from orchestrator.store.records import Snapshot, Version
from orchestrator.store.store import Store
from workloads.errors import ExpertGateError
from workloads.hardware import best_device

FULL_SCAN = 128
"""The most gates that a CPU scores without a shortlist."""
PAGE = 64
"""The mean number of gates in a stack."""


class GateShard:
    """Only a cache. Each call names a version, and is answered for exactly that one."""

    def __init__(self, root: Place) -> None:
        """Reads nothing yet: in an actor, a store that cannot be read would look like a crash."""
        self._root, self._loading = root, threading.Lock()
        self._device = best_device()
        # Two, so that callers on either side of a commit do not evict each other. Whatever they
        # have in common is held once, and is neither read nor stacked again.
        self.holding = lru_cache(maxsize=2)(self._hold)
        self._gates: WeakValueDictionary[str, Gate] = WeakValueDictionary()
        self._pages: WeakValueDictionary[object, GateStack] = WeakValueDictionary()

    def load(self, version: Version) -> None:
        self.holding(version, WHOLE)

    def best(self, version: Version, features: Tensor) -> list[list[Score]]:
        return self.holding(version, WHOLE).best(features)

    def total_errors(
        self, version: Version, features: Tensor, also: str | None = None
    ) -> dict[str, float]:
        return self.holding(version, WHOLE).total_errors(features, also)

    @cached_property
    def _store(self) -> Store:
        return Store(self._root)

    def _hold(self, version: Version, share: Share) -> Holding:
        """Only loading takes the lock, so a version that is held is answered meanwhile."""
        with self._loading:
            return self._load(version, share)

    def _load(self, version: Version, share: Share) -> Holding:
        tasks = self._snapshot(version).tasks
        mine = {name: task.gate for name, task in tasks.items() if share.includes(name)}
        kind = KINDS[self._store.manifest.gates.kind]
        gates = {file: self._gates.get(file) for file in mine.values()}
        absent = [file for file, gate in gates.items() if gate is None]
        for file, content in zip(absent, self._store.get_all(absent), strict=True):
            gates[file] = self._gates[file] = Gate(kind, safetensors.torch.load(content))

        rough = self._device.type == "cpu" and len(mine) > FULL_SCAN
        pages = [self._page(kind, page, rough) for page in _paginate(list(mine.values()))]
        return Holding(list(mine), [self._gates[file] for file in mine.values()], pages, rough)

    def _page(self, kind: type[GateStack], files: tuple[str, ...], rough: bool) -> GateStack:
        if (page := self._pages.get((files, rough))) is None:
            gates = [self._gates[file] for file in files]
            page = kind.join([gate.rough if rough else gate.full for gate in gates], self._device)
            self._pages[files, rough] = page
        return page

    def _snapshot(self, version: Version) -> Snapshot:
        with suppress(ExpertGateError):
            if (snapshot := self._store.snapshot(version.number)).version == version:
                return snapshot
        self._store = Store(self._root)  # another store may have been put in its place
        if (snapshot := self._store.snapshot(version.number)).version != version:
            raise ExpertGateError(
                f"Version {version.number} of the store at {self._root} is not the one that "
                "was opened. The store was replaced while in use: open it again."
            )
        return snapshot


def _paginate(files: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """A gate's own checksum says whether it ends a page, so a change alters only its page."""
    start = 0
    for end, file in enumerate(files, 1):
        if int(file[:4], 16) % PAGE == 0 or end == len(files):
            yield tuple(files[start:end])
            start = end
