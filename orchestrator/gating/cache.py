"""What a router keeps of one store. All that is costly is keyed by file, to outlast commits."""

import logging
import mmap
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from cachetools import LRUCache, cachedmethod

from orchestrator.gating.index import FullScanBuilder, GateIndex, Shard
from orchestrator.gating.kinds import gate_kind
from orchestrator.gating.kinds.base import GateStack
from orchestrator.gating.mean_index import MeanIndexBuilder
from orchestrator.store.index_files import has_index
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_weights
from orchestrator.store.versions import Snapshot, Version
from workloads.base import Weights
from workloads.errors import ExpertGateError

log = logging.getLogger(__name__)

GATE_BYTES = 1536 << 20
"""The bound on the gates that are loaded on demand, beside the indexes."""
MAX_GATES = 16_384
"""The most that are kept, however small, since a process may have only 65,530 memory maps."""
ALIGNMENT = 64


class GateCache:
    """Snapshots, indexes and single gates, each loaded on first use. It is thread-safe."""

    def __init__(self, store: Store, device: torch.device) -> None:
        self.kind = gate_kind(store.manifest.gates)
        self._store, self._lock = store, threading.Condition()
        self._scans = FullScanBuilder(store, self.kind, device)
        self._means = MeanIndexBuilder(store, self.kind, device)
        self._namespaces: dict[str, _Versions] = {}
        self._gates: LRUCache[Any, Weights] = LRUCache(GATE_BYTES, getsizeof=_size)
        self._neighbours: LRUCache[Any, dict[str, float]] = LRUCache(4096)

    def snapshot(self, version: Version) -> Snapshot:
        """Return a version's tasks, or raise unless it is of this store."""
        return self._of(version).snapshot(version)

    def index(self, version: Version, shard: Shard) -> GateIndex:
        """Return the index of a shard of a version's gates."""
        return self._of(version).index(version, shard)

    def is_estimated(self, snapshot: Snapshot) -> bool:
        """Whether a version's index gives only estimates."""
        return self.kind.has_means and has_index(snapshot)

    def stored(self, file: str) -> Weights:
        """Return a gate as it is in the store."""
        return self._gate("stored", file, lambda: load_weights(self._store, file))

    def weights(self, file: str) -> Weights:
        """Return a gate, with all that is derived from it."""
        return self._gate("loaded", file, lambda: self.kind.load(load_weights(self._store, file)))

    def packed(self, file: str) -> GateStack:
        """Return a gate, ready to score."""

        def pack() -> Weights:
            return self.kind.pack(load_weights(self._store, file)).tensors

        return GateStack(self.kind, self._gate("packed", file, pack))

    @cachedmethod(
        lambda self: self._neighbours,
        key=lambda self, key, find: key,
        condition=lambda self: self._lock,
    )
    def neighbours(self, key: Hashable, find: Callable[[], dict[str, float]]) -> dict[str, float]:
        """Remember the result of a search for a task's neighbours."""
        return find()

    @cachedmethod(
        lambda self: self._gates,
        key=lambda self, form, file, load: (form, file),
        condition=lambda self: self._lock,
    )
    def _gate(self, form: str, file: str, load: Callable[[], Weights]) -> Weights:
        return _mapped(load())

    def _of(self, version: Version) -> "_Versions":
        """Each namespace has caches of its own, so that a busy one cannot evict another's index."""
        if (name := version.namespace) not in self._namespaces:
            self._namespaces.setdefault(
                name, _Versions(self._store.in_namespace(name), self._build)
            )
        return self._namespaces[name]

    def _build(self, snapshot: Snapshot, shard: Shard) -> GateIndex:
        if self.is_estimated(snapshot):
            return self._means.build(snapshot, shard)
        tasks = snapshot.tasks
        return self._scans.build({name: tasks.gate(name) for name in tasks if shard.includes(name)})


class _Versions:
    """One namespace's recent versions."""

    def __init__(self, store: Store, build: Callable[[Snapshot, Shard], GateIndex]) -> None:
        self._store, self._build = store, build
        self._lock = threading.Condition()
        self._snapshots: LRUCache[Any, Snapshot] = LRUCache(4)
        # Two, so that callers on either side of a commit do not evict each other.
        self._indexes: LRUCache[Any, GateIndex] = LRUCache(2)

    @cachedmethod(lambda self: self._snapshots, condition=lambda self: self._lock)
    def snapshot(self, version: Version) -> Snapshot:
        if (snapshot := self._store.snapshot(version.number)).version != version:
            raise ExpertGateError(
                f"Version {version.number} of the store at {self._store.root} is not the one that "
                "was opened. The store was replaced while in use: open it again.",
                "conflict",
            )
        return snapshot

    @cachedmethod(lambda self: self._indexes, condition=lambda self: self._lock)
    def index(self, version: Version, shard: Shard) -> GateIndex:
        index = self._build(self.snapshot(version), shard)
        log.info("Indexed %d gates of version %d", len(index.tasks), version.number)
        return index


def _mapped(gate: Weights) -> Weights:
    """Copy a gate to a memory map. On the heap, evictions leave holes that double its size."""
    sizes = [-(-tensor.nbytes // ALIGNMENT) * ALIGNMENT for tensor in gate.values()]
    memory = torch.frombuffer(mmap.mmap(-1, sum(sizes), mmap.MAP_PRIVATE), dtype=torch.uint8)
    return {
        name: part.view(tensor.dtype)[: tensor.numel()].view(tensor.shape).copy_(tensor)
        for (name, tensor), part in zip(gate.items(), memory.split(sizes), strict=True)
    }


def _size(gate: Weights) -> int:
    return max(GATE_BYTES // MAX_GATES, sum(tensor.nbytes for tensor in gate.values()))
