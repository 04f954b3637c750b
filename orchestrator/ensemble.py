"""The Python API.

torch and Ray take seconds to import, so each method imports only what it needs.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from orchestrator.data import concerning, name_tasks, spread
from orchestrator.learning.options import LearnOptions
from orchestrator.learning.replacement import Confirm, check_replacement
from orchestrator.progress import Progress, begin, silent
from orchestrator.runtime.reach import check_lasting
from orchestrator.serving.settings import ServeSettings
from orchestrator.staging import staged
from orchestrator.store.places import Location, Place, resolve
from orchestrator.store.store import Store
from workloads.base import Json, Plan, Survey, Workload
from workloads.errors import ExpertGateError
from workloads.registry import DEFAULT_WORKLOAD, find_workload

if TYPE_CHECKING:
    from orchestrator.evaluation.metrics import Evaluation
    from orchestrator.experts import Experts
    from orchestrator.gating.actors import GatePool
    from orchestrator.gating.shard import GateShard
    from orchestrator.prediction import Predictor
    from orchestrator.store.records import Snapshot, Task


class Ensemble:
    """A store's gates and experts. Make one with `create` or `open`."""

    def __init__(
        self,
        store: Location,
        *,
        at: int | None = None,
        address: str | None = None,
        gate_actors: int | None = None,
        progress: Progress = silent,
    ) -> None:
        """Touches nothing. If there is no store yet, `learn` creates one with the defaults."""
        if gate_actors is not None and gate_actors < 1:
            raise ExpertGateError(f"gate_actors is {gate_actors}. Give 1 or more.")
        self._location = store
        self._at = at
        self._address = address or os.environ.get("RAY_ADDRESS") or None
        self._gate_actors = gate_actors
        self._progress = progress
        self._pool: GatePool | None = None
        self._last_predictor: Predictor | None = None

    @classmethod
    def create(
        cls,
        store: Location,
        *,
        workload: str = DEFAULT_WORKLOAD,
        address: str | None = None,
        gate_actors: int | None = None,
        progress: Progress = silent,
        **options: Any,
    ) -> Self:
        """Create a store. The options are the workload's: `backbone`, `image_size`, `weights`."""
        ensemble = cls(store, address=address, gate_actors=gate_actors, progress=progress)
        ensemble._found(workload, options)
        return ensemble

    @classmethod
    def open(
        cls,
        store: Location,
        *,
        at: int | None = None,
        address: str | None = None,
        gate_actors: int | None = None,
        progress: Progress = silent,
    ) -> Self:
        """Open a store that exists. It follows the latest version, unless held `at` one."""
        ensemble = cls(store, at=at, address=address, gate_actors=gate_actors, progress=progress)
        ensemble._snapshot()
        return ensemble

    @property
    def path(self) -> Place:
        """The store's folder, or its URL."""
        return self._store.root

    @property
    def version(self) -> int:
        return self._snapshot().version.number

    def describe(self) -> Json:
        """What the store fixed when it was created."""
        manifest = self._store.manifest
        return {"store": str(self.path), "workload": manifest.workload, **manifest.settings}

    def tasks(self) -> list[Json]:
        """In the order in which they were learned."""
        return [task.describe() for task in self._snapshot().tasks.values()]

    def history(self) -> list[Json]:
        """What made each version."""
        changes = enumerate(self._store.history(), 1)
        return [{"version": number, **change.describe()} for number, change in changes]

    def remove(self, task: str) -> Json:
        """Take a task out of the ensemble. Gives the new entry of `history`."""
        self._check_latest()
        return self._entry(self._store.remove(task))

    def rollback(self, version: int) -> Json:
        """Make a new version that equals an old one. Gives the new entry of `history`."""
        self._check_latest()
        return self._entry(self._store.rollback(version))

    def learn(self, *data: Any, **options: Any) -> list[Json]:
        """Learn each as a task, in order: a path, "NAME=PATH", or {name: path or dataset}.

        The options are `depth`, `parent`, `transfer`, `tune`, `workers`, `gpu`, `replace` and
        `confirm`. Gives the new tasks.
        """
        return list(self.iter_learn(*data, **options))

    def iter_learn(
        self, *data: Any, confirm: Confirm = lambda _: False, **options: Any
    ) -> Iterator[Json]:
        """`learn`, giving each task as it is committed. All data is checked before the first."""
        named, chosen = name_tasks(data), LearnOptions.parse(options)
        self._check_latest()
        old: Mapping[str, Task] = {}
        if exists := Store.exists(self._location):
            old = (snapshot := self._snapshot()).tasks
            for name in () if chosen.replace else named:
                snapshot.check_free(name)
        else:
            Store.check_vacant(self._location)
        chosen.check(old.keys() - named.keys())
        with staged(self._progress) as staging:
            named = {name: staging.local(source) for name, source in named.items()}
            workload = self._store.manifest.workload if exists else DEFAULT_WORKLOAD
            surveys = self._survey(named, workload)
            for name in filter(old.__contains__, named):
                check_replacement(old[name], surveys[name], confirm)
            if not exists:
                self._found(DEFAULT_WORKLOAD, {})
            self._workload.check(Plan(depth=chosen.depth))

            with self._on_ray() as gates:
                from orchestrator.learning.job import learner_on_ray

                learner = learner_on_ray(self._store, self._workload, gates, chosen, self._progress)
                for name, source in named.items():
                    with concerning(name):
                        size = surveys[name].samples
                        task = learner.learn(name, source, chosen, size, old.get(name))
                    yield task.describe()

    def predict(self, *inputs: Any, **options: Any) -> list[Json]:
        """A record for each input, in order. The options are those of `iter_predict`."""
        return list(self.iter_predict(*inputs, **options))

    def iter_predict(
        self,
        *inputs: Any,
        task: str | None = None,
        reject: bool = True,
        workers: int | None = None,
        gpu: bool | None = None,
    ) -> Iterator[Json]:
        """For more inputs than fit in memory. `task` skips the gates; `workers` share the work."""
        if task is not None:
            self._snapshot().task(task)
        if workers is not None and workers < 1:
            raise ExpertGateError(f"workers is {workers}. Give 1 or more.")
        on_ray = self._on_ray() if workers else nullcontext()
        with on_ray, self._predictor() as predictor, staged(self._progress) as staging:
            from orchestrator.prediction import read_inputs

            samples = read_inputs(predictor.workload, spread(inputs), staging.local)
            records = predictor.stream(samples, task, reject)
            if workers:
                from orchestrator.bulk import Bulk

                bulk = Bulk(self.path, predictor.snapshot.version, self._gate_actors, task, reject)
                records = bulk.stream(samples, workers, gpu)
            advance = begin(self._progress, "predicting")
            for record in records:
                advance(1)
                texts = {key: record[key] for key in ("input", "error") if key in record}
                yield record | {key: staging.original(text) for key, text in texts.items()}

    def evaluate(self, *data: Any) -> Json:
        """Metrics on each task's test data, named as for `learn`, and their mean over tasks."""
        return self._evaluate(data).metrics()

    def report(self, *data: Any, output: str | os.PathLike[str] = "report.html") -> Path:
        """Write the ensemble's picture as HTML. Test data adds accuracy and routing to it."""
        check_lasting(path := Path(output))
        if path.suffix.lower() not in (".html", ".htm") or not path.parent.is_dir():
            raise ExpertGateError(
                f"Cannot write a report to {path}. Give a FILE.html in a folder that exists."
            )
        snapshot = self._snapshot()
        snapshot.check_not_empty()
        from orchestrator.evaluation.report import render_report

        store = {"name": Path(self.path).name, **self.describe()}
        evaluation = self._evaluate(data) if data else None
        path.write_text(render_report(store, snapshot, evaluation), "utf-8", "replace")
        return path

    @contextmanager
    def serve(self, host: str = "127.0.0.1", port: int = 8000, **options: Any) -> Iterator[str]:
        """Serve for the length of a block, giving the server's URL.

        The options are `replicas`, `max_replicas`, `gpus`, `cache_mb` and `timeout`.
        """
        given = {"store": str(self.path), "at": self._at, "gate_actors": self._gate_actors}
        settings = ServeSettings.parse(options | given)
        from orchestrator.serving.server import claimed_port, running

        with claimed_port(host, port) as port, self._on_ray():
            begin(self._progress, "starting Ray Serve")
            with running(settings, host, port) as url:
                yield url

    @contextmanager
    def connect(self) -> Iterator[Self]:
        """Keep Ray up for a block of calls, all of which then route through the gate actors."""
        with self._on_ray():
            yield self

    @cached_property
    def _store(self) -> Store:
        return Store(self._location)

    @cached_property
    def _workload(self) -> Workload:
        begin(self._progress, "loading the model")
        from orchestrator.store.tensors import load_workload

        return load_workload(self._store)

    @cached_property
    def _experts(self) -> Experts:
        from orchestrator.experts import Experts

        return Experts(self._store, self._workload)

    @cached_property
    def _local_gates(self) -> GateShard:
        from orchestrator.gating.shard import GateShard

        return GateShard(self.path)

    def _snapshot(self) -> Snapshot:
        return self._store.snapshot(self._at)

    def _check_latest(self) -> None:
        if self._at is not None:
            raise ExpertGateError("An old version cannot change. Open the store without `at`.")
        check_lasting(resolve(self._location))

    def _entry(self, snapshot: Snapshot) -> Json:
        return self.history()[snapshot.version.number - 1]

    def _found(self, workload: str, options: Json) -> None:
        check_lasting(resolve(self._location))
        Store.check_vacant(self._location)
        begin(self._progress, "creating the store")
        from orchestrator.store.tensors import serialise

        base = find_workload(workload).found(options)
        self._store = Store.create(
            self._location, workload, base.settings, serialise(base.weights), base.gates
        )

    def _evaluate(self, data: tuple[Any, ...]) -> Evaluation:
        named = name_tasks(data)
        for name in named:
            self._snapshot().task(name, "; name the data with NAME=PATH")
        with self._predictor() as predictor, staged(self._progress) as staging:
            from orchestrator.evaluation.metrics import evaluate

            named = {name: staging.local(source) for name, source in named.items()}
            return evaluate(predictor, named, self._progress)

    def _survey(self, named: dict[str, Any], workload: str) -> dict[str, Survey]:
        survey, found = find_workload(workload).survey, {}
        for name, source in named.items():
            with concerning(name):
                found[name] = survey(source, begin(self._progress, f"{name}: checking the data"))
        return found

    @contextmanager
    def _on_ray(self) -> Iterator[GatePool]:
        if self._pool is not None:
            yield self._pool
            return
        begin(self._progress, "starting Ray" if self._address in (None, "local") else "joining Ray")
        from orchestrator.gating.actors import GatePool
        from orchestrator.runtime.cluster import connected
        from orchestrator.sharing import check_shared

        with connected(self._address):
            try:
                check_shared(self._store)
                self._pool = GatePool(self.path, self._gate_actors)
                yield self._pool
            finally:
                self._pool = None

    @contextmanager
    def _predictor(self) -> Iterator[Predictor]:
        """With no cluster in play, the gates are scored in this process."""
        snapshot = self._snapshot()
        snapshot.check_not_empty()
        on_ray = self._pool or self._address or self._gate_actors
        with self._on_ray() if on_ray else nullcontext(self._local_gates) as gates:
            from orchestrator.prediction import Predictor

            # Kept between calls, since it holds the metrics that settle close routes.
            kept = self._last_predictor
            if not (kept and kept.gates is gates and kept.snapshot.version == snapshot.version):
                kept = self._last_predictor = Predictor(snapshot, gates, self._experts)
            yield kept
