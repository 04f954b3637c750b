"""The resources behind one Ensemble, each opened on first use: its store, model, Ray and gates.

torch and Ray take seconds to import, so each method imports only what it needs.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING

from orchestrator.data.paths import check_persistent
from orchestrator.progress import Progress, begin, silent
from orchestrator.store.locations import Location, resolve
from orchestrator.store.records import DEFAULT_NAMESPACE, Snapshot, check_namespace
from orchestrator.store.store import Store
from workloads.base import Json, Workload
from workloads.errors import ExpertGateError
from workloads.registry import find_workload
from workloads.spelling import option

if TYPE_CHECKING:
    from orchestrator.gating.actors import GatePool
    from orchestrator.gating.router import Router
    from orchestrator.inference.experts import ExpertCache
    from orchestrator.inference.predictor import Predictor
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
        self._pool: GatePool | None = None

    @cached_property
    def store(self) -> Store:
        """The open store."""
        return Store(self.location, self.namespace)

    @cached_property
    def workload(self) -> Workload:
        """The store's workload, with its shared model loaded."""
        begin(self.progress, "loading the model")
        from orchestrator.store.tensors import load_workload

        return load_workload(self.store)

    @cached_property
    def local_gates(self) -> Router:
        """The gates, held in this process."""
        from orchestrator.gating.router import Router

        return Router(self.store.root)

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

        shared = find_workload(workload).found(options)
        gate_kind(shared.gates)  # refuses a kind that does not exist
        self.store = Store.create(
            self.location, workload, shared.settings, serialise(shared.weights), shared.gates
        ).in_namespace(self.namespace)

    @contextmanager
    def workers(self, number: int, gpu: bool | None) -> Iterator[Workers]:
        """Connect to Ray for a block and plan a job's workers, or refuse what cannot fit."""
        check_positive("workers", number)
        with self._connected():
            from orchestrator.runtime.nodes import max_cluster
            from orchestrator.runtime.workers import plan_workers

            yield plan_workers(number, gpu, max_cluster())

    @contextmanager
    def gate_pool(self) -> Iterator[GatePool]:
        """Connect to Ray for a block, and provide the gate actors. Nested blocks share them."""
        if self._pool is not None:
            yield self._pool
            return
        with self._connected():
            from orchestrator.data.shared_storage import check_shared
            from orchestrator.gating.actors import GatePool

            try:
                check_shared(self.store)
                self._pool = GatePool(self.store.root, self.gate_actors)
                yield self._pool
            finally:
                self._pool = None

    @contextmanager
    def predictor(self) -> Iterator[Predictor]:
        """Provide a Predictor. It uses the gate actors only if the user has asked for a cluster."""
        snapshot = self.snapshot()
        snapshot.check_not_empty()
        on_ray = self._pool or self._address or self.gate_actors
        with self.gate_pool() if on_ray else nullcontext(self.local_gates) as gates:
            from orchestrator.inference.predictor import Predictor

            yield Predictor(snapshot, gates, self._experts)

    @contextmanager
    def _connected(self) -> Iterator[None]:
        from orchestrator.runtime.cluster import connected

        with connected(self._address, self.progress):
            yield

    @cached_property
    def _experts(self) -> ExpertCache:
        from orchestrator.inference.experts import ExpertCache

        return ExpertCache(self.store, self.workload)


def check_positive(name: str, value: int) -> None:
    """Raise unless an option that counts something is 1 or more."""
    if value < 1:
        raise ExpertGateError(f"{option(name)} is {value}. Give 1 or more.", "invalid_option")
