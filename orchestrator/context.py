"""The resources behind one Ensemble, each opened on first use: its store, model, Ray and gates.

torch and Ray take seconds to import, so each method imports only what it needs.
"""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING

from orchestrator.data.paths import check_persistent
from orchestrator.progress import Progress, begin, silent
from orchestrator.store.locations import Location, resolve
from orchestrator.store.records import DEFAULT_NAMESPACE, check_namespace
from orchestrator.store.store import Store
from orchestrator.store.versions import Snapshot
from workloads.base import Json, Workload
from workloads.errors import ExpertGateError
from workloads.registry import find_workload
from workloads.spelling import option

if TYPE_CHECKING:
    from orchestrator.gating.actors import GatePool
    from orchestrator.gating.router import Router
    from orchestrator.inference.experts import ExpertCache
    from orchestrator.inference.predictor import Predictor
    from orchestrator.runtime.launcher import PrivateRay
    from orchestrator.runtime.workers import Workers


class Context:
    """Opens and caches an Ensemble's resources. Its arguments are those of `Ensemble.open`."""

    def __init__(
        self,
        location: Location,
        at: int | None = None,
        address: str | None = None,
        gate_actors: int | None = None,
        progress: Progress = silent,
        namespace: str = DEFAULT_NAMESPACE,
    ) -> None:
        if gate_actors is not None:
            check_positive("gate_actors", gate_actors)
        self.location, self.at, self.namespace = location, at, check_namespace(namespace)
        self.gate_actors, self.progress = gate_actors, progress
        self._address = address or os.environ.get("RAY_ADDRESS") or None
        self._may_use_gpu = True
        self._starting: Callable[[], PrivateRay] | None = None
        self._pools: dict[bool, GatePool] = {}
        """The gate actors of the blocks that are running, by whether they may use GPUs."""

    @cached_property
    def on_cpu(self) -> Context:
        """A context on the same store and connection, in which this process uses no GPU."""
        other = copy.copy(self)
        other._may_use_gpu = False
        for on_a_device in ("workload", "local_gates", "_experts"):
            vars(other).pop(on_a_device, None)
        return other

    @property
    def has_gpu(self) -> bool:
        """Whether this process computes on a GPU."""
        from workloads.hardware import best_device

        return self._may_use_gpu and best_device().type == "cuda"

    @property
    def is_on_a_cluster(self) -> bool:
        """Whether the user has named a Ray cluster to join."""
        return self._address not in (None, "local")

    @property
    def is_on_ray(self) -> bool:
        """Whether the user has asked for a cluster or for actors, or is connected already."""
        is_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        return bool(self._address or self.gate_actors or is_connected)

    @cached_property
    def store(self) -> Store:
        """The open store."""
        return Store(self.location, self.namespace)

    @cached_property
    def workload(self) -> Workload:
        """The store's workload, with its shared model loaded."""
        begin(self.progress, "loading the model")
        from orchestrator.store.tensors import load_workload
        from workloads.hardware import allowing_gpu

        with allowing_gpu(self._may_use_gpu):
            return load_workload(self.store)

    @cached_property
    def local_gates(self) -> Router:
        """The gates, held in this process."""
        from orchestrator.gating.router import Router
        from workloads.hardware import allowing_gpu

        with allowing_gpu(self._may_use_gpu):
            return Router(self.store)

    def snapshot(self) -> Snapshot:
        """Return the version in use: `at`, or else the latest."""
        return self.store.snapshot(self.at)

    def check_writable(self) -> None:
        """Raise if a change to the store could not be made, or would not last."""
        if self.at is not None:
            raise ExpertGateError(
                "An old version cannot change. Open the store without `at`.", "invalid_option"
            )
        check_persistent(resolve(self.location))

    def create_store(self, workload: str, options: Json) -> None:
        """Create the store, with the workload's options."""
        self.check_writable()
        Store.check_vacant(self.location)
        begin(self.progress, "creating the store")
        from orchestrator.gating.kinds import gate_kind
        from orchestrator.store.tensors import serialise
        from workloads.hardware import allowing_gpu

        with allowing_gpu(False):
            shared = find_workload(workload).found(options)
        gate_kind(shared.gates)  # refuses a kind that does not exist
        self.store = Store.create(
            self.location, workload, shared.settings, serialise(shared.weights), shared.gates
        ).in_namespace(self.namespace)

    def check_gpu(self) -> None:
        """Raise unless this process can use a GPU."""
        from workloads.hardware import gpu_fault

        if fault := gpu_fault():
            raise ExpertGateError(
                f"This machine has no GPU that can be used ({fault}). Leave out {option('gpu')}, "
                f"or use a cluster's with {option('workers')}.",
                "insufficient_resources",
            )

    def check_workers(self, number: int, gpu: bool | None) -> None:
        """On a connected cluster that cannot grow, refuse workers that cannot fit."""
        from orchestrator.runtime.nodes import is_autoscaled, nodes_in_use
        from orchestrator.runtime.workers import plan_workers

        if not is_autoscaled():
            plan_workers(number, self._wants_gpu(gpu), nodes_in_use())

    @contextmanager
    def workers(self, number: int, gpu: bool | None) -> Iterator[Workers]:
        """Connect to Ray for a block, and find room for a job's workers or else refuse."""
        check_positive("workers", number)
        with self.connected():
            from orchestrator.runtime.workers import acquire_workers

            yield acquire_workers(number, self._wants_gpu(gpu), self.progress)

    @contextmanager
    def gate_pool(self, gpu: bool = True) -> Iterator[GatePool]:
        """Connect to Ray for a block, and provide the gate actors. Nested blocks share them."""
        if (gpu := gpu and self._wants_gpu(None) is not False) in self._pools:
            yield self._pools[gpu]
            return
        with self.connected():
            from orchestrator.data.shared_storage import check_shared
            from orchestrator.gating.actors import GatePool

            check_shared(self.store)
            self._pools[gpu] = GatePool(self.store.root, self.gate_actors, gpu=gpu)
            try:
                yield self._pools[gpu]
            finally:
                del self._pools[gpu]

    @contextmanager
    def predictor(self) -> Iterator[Predictor]:
        """Provide a Predictor. It uses the gate actors only if the user has asked for a cluster."""
        snapshot = self.snapshot()
        snapshot.check_not_empty()
        on_ray = self._pools or self._address or self.gate_actors
        source = self.gate_pool(self._may_use_gpu) if on_ray else nullcontext(self.local_gates)
        with source as gates:
            from orchestrator.inference.predictor import Predictor

            yield Predictor(snapshot, gates, self._experts)

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Connect to Ray for a block."""
        from orchestrator.runtime.cluster import connected

        with connected(self._address, self.progress, self._starting):
            yield

    @contextmanager
    def starting_ray(self) -> Iterator[None]:
        """Start a private Ray in the background, for any connection that a block then makes."""
        from orchestrator.runtime.launcher import starting_private_ray

        with starting_private_ray() as self._starting:
            try:
                yield
            finally:
                self._starting = None

    def _wants_gpu(self, gpu: bool | None) -> bool | None:
        """By default, a workload that has no use for a GPU is given none."""
        if gpu is None and Store.exists(self.location):
            return None if find_workload(self.store.manifest.workload).uses_gpu else False
        return gpu

    @cached_property
    def _experts(self) -> ExpertCache:
        from orchestrator.inference.experts import ExpertCache

        return ExpertCache(self.store, self.workload)


def check_positive(name: str, value: int) -> None:
    """Raise unless an option that counts something is 1 or more."""
    if value < 1:
        raise ExpertGateError(f"{option(name)} is {value}. Give 1 or more.", "invalid_option")
