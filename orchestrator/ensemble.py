"""The Python API. What needs torch or Ray is imported late, since those take seconds."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from orchestrator.context import Context
from orchestrator.data import ReadOptions, name_tasks, spread
from orchestrator.intake import Warn, learn_all
from orchestrator.learning.consent import Confirm, decline
from orchestrator.learning.options import LearnOptions
from orchestrator.progress import Progress, begin, silent
from orchestrator.runtime.reach import check_lasting
from orchestrator.serving.settings import ServeSettings
from orchestrator.staging import staged
from orchestrator.store.check import check
from orchestrator.store.garbage import collect
from orchestrator.store.places import Location, Place
from orchestrator.store.store import Store
from workloads.base import Json
from workloads.errors import ExpertGateError
from workloads.registry import DEFAULT_WORKLOAD, find_workload

if TYPE_CHECKING:
    from orchestrator.evaluation.metrics import Evaluation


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
        self._context = Context(store, at, address, gate_actors, progress)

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
        ensemble._context.found(workload, options)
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
        ensemble._context.store.check_kept(ensemble.version)
        return ensemble

    @property
    def path(self) -> Place:
        """The store's folder, or its URL."""
        return self._context.store.root

    @property
    def version(self) -> int:
        return self._context.snapshot().version.number

    def describe(self) -> Json:
        """What the store fixed when it was created."""
        manifest = self._context.store.manifest
        return {"store": str(self.path), "workload": manifest.workload, **manifest.settings}

    def tasks(self) -> list[Json]:
        """In the order in which they were learned."""
        return [task.describe() for task in self._context.snapshot().tasks.values()]

    def history(self) -> list[Json]:
        """What made each version, and whether `gc` has since taken files that it needs."""
        store = self._context.store
        return [
            {"version": number, **change.describe(), "lost": number in store.log.lost}
            for number, change in enumerate(store.history(), 1)
        ]

    def remove(self, task: str) -> Json:
        """Take a task out of the ensemble. Gives the new entry of `history`."""
        self._context.check_changeable()
        made = self._context.store.remove(task).version
        return self.history()[made.number - 1]

    def rollback(self, version: int) -> Json:
        """Make a new version that equals an old one. Gives the new entry of `history`."""
        self._context.check_changeable()
        made = self._context.store.rollback(version).version
        return self.history()[made.number - 1]

    def check(self) -> Json:
        """Read every file of every version that is left, and list the `faults`."""
        begin(self._context.progress, "reading the store")
        return check(Store(self._context.location))

    def gc(self, *, keep: int = 1, confirm: Callable[[Json], bool] = lambda _: False) -> Json:
        """Delete what the last `keep` versions do not need, if `confirm` agrees to the plan."""
        self._context.check_changeable()
        begin(self._context.progress, "reading the store")
        return collect(self._context.store, keep, confirm)

    def learn(self, *data: Any, **options: Any) -> list[Json]:
        """Learn each as a task, in order: a path, "NAME=PATH", or {name: path or dataset}.

        The options are `confirm`, `warn` and the fields of LearnOptions. Gives the new tasks.
        """
        return list(self.iter_learn(*data, **options))

    def iter_learn(
        self,
        *data: Any,
        confirm: Confirm = decline,
        warn: Warn = lambda task, note: None,
        **options: Any,
    ) -> Iterator[Json]:
        """`learn`, giving each task as it is committed. All data is checked before the first.

        `confirm` is asked before an old task loses inputs, classes or most of its samples. `warn`
        is given each task's name with each note on its data, before any training.
        """
        return learn_all(
            self._context, name_tasks(data), LearnOptions.parse(options), confirm, warn
        )

    def predict(self, *inputs: Any, **options: Any) -> list[Json]:
        """A record for each input, in order. The options are those of `iter_predict`."""
        return list(self.iter_predict(*inputs, **options))

    def iter_predict(
        self,
        *inputs: Any,
        task: str | Iterable[str] | None = None,
        reject: bool = True,
        workers: int | None = None,
        gpu: bool | None = None,
        **reading: Any,
    ) -> Iterator[Json]:
        """For more inputs than fit in memory. `workers` share the work.

        `task` is one name or several: only their gates compete. An input can still be unknown,
        unless `reject` is false. The other options are the fields of ReadOptions.
        """
        context = self._context
        snapshot = context.snapshot()
        snapshot.check_not_empty()
        named = [task] if isinstance(task, str) else list(task or ())
        if task is not None and not named:
            raise ExpertGateError("The list of tasks is empty. Name some, or leave `task` out.")
        for name in named:
            snapshot.task(name)
        from orchestrator.gating.routing import candidates
        from orchestrator.prediction import read_inputs

        among = candidates(named)
        with ExitStack() as stack:
            kind = find_workload(context.store.manifest.workload)
            options = ReadOptions.parse(reading)
            staging = stack.enter_context(staged(kind, options, context.progress))
            samples = read_inputs(kind, spread(inputs), staging.local)
            if workers is None:
                records = stack.enter_context(context.predictor()).stream(samples, among, reject)
            else:
                from orchestrator.bulk import Bulk

                planned = stack.enter_context(context.room_for(workers, gpu))
                stack.enter_context(context.gate_pool())
                bulk = Bulk(self.path, snapshot.version, context.gate_actors, among, reject)
                records = bulk.stream(samples, planned)
            advance = begin(context.progress, "predicting")
            for record in records:
                advance(1)
                texts = {key: record[key] for key in ("input", "error") if key in record}
                yield record | {key: staging.original(text) for key, text in texts.items()}

    def evaluate(self, *data: Any, **reading: Any) -> Json:
        """Metrics on each task's test data, named as for `learn`, and their mean over tasks."""
        return self._evaluate(data, ReadOptions.parse(reading)).metrics()

    def report(
        self, *data: Any, output: str | os.PathLike[str] = "report.html", **reading: Any
    ) -> Path:
        """Write the ensemble's picture as HTML. Test data adds accuracy and routing to it."""
        check_lasting(path := Path(output))
        if path.suffix.lower() not in (".html", ".htm") or not path.parent.is_dir():
            raise ExpertGateError(
                f"Cannot write a report to {path}. Give a FILE.html in a folder that exists."
            )
        snapshot = self._context.snapshot()
        snapshot.check_not_empty()
        from orchestrator.evaluation.report import illustrate, render_report

        store = {"name": Path(self.path).name, **self.describe()}
        evaluation = self._evaluate(data, ReadOptions.parse(reading)) if data else None
        figures = illustrate(self._context.store, snapshot, evaluation)
        path.write_text(render_report(store, snapshot, evaluation, figures), "utf-8", "replace")
        return path

    @contextmanager
    def serve(self, host: str = "127.0.0.1", port: int = 8000, **options: Any) -> Iterator[str]:
        """Serve for the length of a block, giving the server's URL.

        The options are `replicas`, `max_replicas`, `gpus`, `cache_mb` and `timeout`.
        """
        context = self._context
        given = {"store": str(self.path), "at": context.at, "gate_actors": context.gate_actors}
        settings = ServeSettings.parse(options | given)
        from orchestrator.serving.server import claimed_cluster, claimed_port, running

        with claimed_port(host, port) as port, context.gate_pool(), claimed_cluster():
            begin(context.progress, "starting Ray Serve")
            with running(settings, host, port) as url:
                yield url

    @contextmanager
    def connect(self) -> Iterator[Self]:
        """Keep Ray up for a block of calls, all of which then route through the gate actors."""
        with self._context.gate_pool():
            yield self

    def _evaluate(self, data: tuple[Any, ...], options: ReadOptions) -> Evaluation:
        context, named = self._context, name_tasks(data)
        for name in named:
            context.snapshot().task(name, "; name the data with NAME=PATH")
        kind = find_workload(context.store.manifest.workload)
        with context.predictor() as predictor, staged(kind, options, context.progress) as staging:
            from orchestrator.evaluation.metrics import evaluate

            local = {name: staging.local(source) for name, source in named.items()}
            return evaluate(predictor, local, context.progress)
