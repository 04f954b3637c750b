"""What an Ensemble has loaded and started so far.

torch and Ray take seconds to import, so each method imports only what it needs.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING

from orchestrator.progress import Progress, begin
from orchestrator.runtime.reach import check_lasting
from orchestrator.store.places import Location, resolve
from orchestrator.store.records import Snapshot
from orchestrator.store.store import Store
from workloads.base import Json, Workload
from workloads.errors import ExpertGateError
from workloads.registry import find_workload

if TYPE_CHECKING:
    from orchestrator.experts import Experts
    from orchestrator.gating.actors import GatePool
    from orchestrator.gating.shard import GateShard
    from orchestrator.prediction import Predictor
    from orchestrator.runtime.workers import Workers


class Context:
    def __init__(
        self,
        location: Location,
        at: int | None,
        address: str | None,
        gate_actors: int | None,
        progress: Progress,
    ) -> None:
        if gate_actors is not None and gate_actors < 1:
            raise ExpertGateError(f"gate_actors is {gate_actors}. Give 1 or more.")
        self.location, self.at, self.gate_actors, self.progress = (
            location,
            at,
            gate_actors,
            progress,
        )
        self._address = address or os.environ.get("RAY_ADDRESS") or None
        self._pool: GatePool | None = None
        self._last_predictor: Predictor | None = None

    @cached_property
    def store(self) -> Store:
        return Store(self.location)

    @cached_property
    def workload(self) -> Workload:
        begin(self.progress, "loading the model")
        from orchestrator.store.tensors import load_workload

        return load_workload(self.store)

    def snapshot(self) -> Snapshot:
        return self.store.snapshot(self.at)

    def check_changeable(self) -> None:
        if self.at is not None:
            raise ExpertGateError("An old version cannot change. Open the store without `at`.")
        check_lasting(resolve(self.location))

    def found(self, workload: str, options: Json) -> None:
        self.check_changeable()
        Store.check_vacant(self.location)
        begin(self.progress, "creating the store")
        from orchestrator.store.tensors import serialise

        base = find_workload(workload).found(options)
        self.store = Store.create(
            self.location, workload, base.settings, serialise(base.weights), base.gates
        )

    @contextmanager
    def room_for(self, workers: int, gpu: bool | None) -> Iterator[Workers]:
        """Join Ray, and refuse at once what it cannot provide."""
        if workers < 1:
            raise ExpertGateError(f"workers is {workers}. Give 1 or more.")
        with self._joined():
            from orchestrator.runtime.nodes import attainable
            from orchestrator.runtime.workers import plan_workers

            yield plan_workers(workers, gpu, attainable())

    @contextmanager
    def gate_pool(self) -> Iterator[GatePool]:
        if self._pool is not None:
            yield self._pool
            return
        with self._joined():
            from orchestrator.gating.actors import GatePool
            from orchestrator.sharing import check_shared

            try:
                check_shared(self.store)
                self._pool = GatePool(self.store.root, self.gate_actors)
                yield self._pool
            finally:
                self._pool = None

    @contextmanager
    def predictor(self) -> Iterator[Predictor]:
        """With no cluster in play, the gates are scored in this process."""
        snapshot = self.snapshot()
        snapshot.check_not_empty()
        on_ray = self._pool or self._address or self.gate_actors
        with self.gate_pool() if on_ray else nullcontext(self._local_gates) as gates:
            from orchestrator.prediction import Predictor

            # Kept between calls, since it holds the metrics that settle close routes.
            kept = self._last_predictor
            if not (kept and kept.gates is gates and kept.snapshot.version == snapshot.version):
                kept = self._last_predictor = Predictor(snapshot, gates, self._experts)
            yield kept

    @contextmanager
    def _joined(self) -> Iterator[None]:
        from orchestrator.runtime.cluster import connected

        with connected(self._address, self.progress):
            yield

    @cached_property
    def _experts(self) -> Experts:
        from orchestrator.experts import Experts

        return Experts(self.store, self.workload)

    @cached_property
    def _local_gates(self) -> GateShard:
        from orchestrator.gating.shard import GateShard

        return GateShard(self.store.root)
