"""The Python API. Modules that need torch or Ray are imported late, since those take seconds."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from orchestrator.context import Context
from orchestrator.data.naming import name_tasks, sources_of
from orchestrator.data.paths import check_output_file
from orchestrator.data.staging import ReadOptions, staged
from orchestrator.inference.options import PredictOptions
from orchestrator.learning.classes import edit_class
from orchestrator.learning.confirmation import Confirm, decline
from orchestrator.learning.from_inbox import learn_inbox
from orchestrator.learning.options import LearnOptions
from orchestrator.learning.pipeline import Warn, ignore, learn_tasks
from orchestrator.progress import Progress, begin, clear_bar, default_progress, showing, shown
from orchestrator.schemas import (
    Comparison,
    GroupRecord,
    HistoryRecord,
    KeyRecord,
    Metrics,
    NamespaceRecord,
    NewKey,
    PredictionRecord,
    TaskRecord,
)
from orchestrator.serving.settings import ServeSettings
from orchestrator.store.check import check
from orchestrator.store.garbage import collect
from orchestrator.store.keys import KeyRing
from orchestrator.store.locations import Location, PathOrUrl, resolve
from orchestrator.store.records import DEFAULT_NAMESPACE, check_namespace
from orchestrator.store.store import Store
from orchestrator.store.versions import Snapshot, TaskListing
from workloads.base import Json
from workloads.errors import ExpertGateError
from workloads.registry import DEFAULT_WORKLOAD, find_workload
from workloads.spelling import option

if TYPE_CHECKING:
    from orchestrator.evaluation.metrics import Evaluation


class Ensemble:
    """The gates and experts in one namespace of a store. Make one with `create` or `open`.

    Each method does what the command of the same name does, and returns what that prints with
    `--json`. A fault that the caller can put right raises ExpertGateError. It is not thread-safe.
    """

    def __init__(
        self,
        store: Location,
        *,
        namespace: str | None = None,
        at: int | None = None,
        address: str | None = None,
        gate_actors: int | None = None,
        progress: Progress | None = None,
    ) -> None:
        """Refer to a store without opening it. If there is none, `learn` creates a default one."""
        self._is_confined = namespace is not None
        name = DEFAULT_NAMESPACE if namespace is None else namespace
        self._context = Context(
            store, at, address, gate_actors, progress or default_progress(), name
        )

    @classmethod
    def create(
        cls,
        store: Location,
        *,
        workload: str = DEFAULT_WORKLOAD,
        namespace: str | None = None,
        address: str | None = None,
        gate_actors: int | None = None,
        progress: Progress | None = None,
        **options: Any,
    ) -> Self:
        """Create a store. `options` are the workload's, such as `backbone` and `image_size`."""
        ensemble = cls(
            store, namespace=namespace, address=address, gate_actors=gate_actors, progress=progress
        )
        with showing(ensemble._context.progress):
            ensemble._context.create_store(workload, options)
        return ensemble

    @classmethod
    def open(
        cls,
        store: Location,
        *,
        namespace: str | None = None,
        at: int | None = None,
        address: str | None = None,
        gate_actors: int | None = None,
        progress: Progress | None = None,
    ) -> Self:
        """Open a store that exists.

        `namespace` is whose tasks to use. `at` holds it at one version; otherwise it follows the
        latest. `address` is a Ray cluster to join, `gate_actors` the number of actors for the
        gates, and `progress` a callback for each Step, in place of the default bars.
        """
        ensemble = cls(
            store,
            namespace=namespace,
            at=at,
            address=address,
            gate_actors=gate_actors,
            progress=progress,
        )
        ensemble._context.store.check_not_collected(ensemble.version)
        return ensemble

    @property
    def path(self) -> PathOrUrl:
        """The store's folder, or its URL."""
        return self._context.store.root

    @property
    def namespace(self) -> str:
        """The name of the namespace in use."""
        return self._context.namespace

    @property
    def version(self) -> int:
        """The number of the version in use."""
        return self._context.store.version(self._context.at).number

    @property
    def pinned(self) -> int | None:
        """The version at which servers are held, if they are."""
        self._context.store.log.catch_up()
        return self._context.store.timeline.pinned

    @property
    def classes(self) -> Classes:
        """The commands that edit a task's classes: `classes.rename` and `classes.drop`."""
        return Classes(self._context)

    @property
    def keys(self) -> Keys:
        """The commands that manage API keys: `keys.add`, `keys.list` and `keys.revoke`."""
        return Keys(self._context, self._is_confined)

    def namespaces(self) -> list[NamespaceRecord]:
        """List the namespaces that have had a change or a key."""
        (store := self._context.store).log.catch_up()
        keys = KeyRing(store.files).records()
        live = Counter(key["namespace"] for key in keys if not key["revoked"])
        names = dict.fromkeys([*store.log.namespaces, *(key["namespace"] for key in keys)])
        return [
            {
                "name": own.namespace,
                "tasks": len(own.snapshot(version := own.timeline.latest.number).tasks),
                "version": version,
                "pinned": own.timeline.pinned,
                "keys": live[own.namespace],
            }
            for own in map(store.in_namespace, names)
        ]

    def describe(self) -> Json:
        """Return the settings that were fixed when the store was created."""
        manifest = self._context.store.manifest
        return {"store": str(self.path), "workload": manifest.workload, **manifest.settings}

    def tasks(self, **options: Any) -> list[TaskRecord]:
        """List the tasks, in the order in which they were learned. Options are TaskListing's."""
        return self._context.snapshot().listing(TaskListing.parse(options))

    def history(self) -> list[HistoryRecord]:
        """List the change that made each version."""
        store = self._context.store
        return list(map(store.describe_change, range(1, store.version().number + 1)))

    def remove(self, task: str) -> HistoryRecord:
        """Take a task out of the ensemble. Returns the new entry of `history`."""
        self._context.check_writable()
        return self._entry(self._context.store.remove(task))

    def rollback(self, version: int) -> HistoryRecord:
        """Make a new version that equals an old one. Returns the new entry of `history`."""
        self._context.check_writable()
        return self._entry(self._context.store.rollback(version))

    def pin(self, version: int) -> HistoryRecord:
        """Hold every server on the store at a version. Returns the new entry of `history`."""
        self._context.check_writable()
        return self._entry(self._context.store.pin(version))

    def unpin(self) -> HistoryRecord:
        """Let servers follow the latest version again. Returns the new entry of `history`."""
        self._context.check_writable()
        return self._entry(self._context.store.unpin())

    def check(self) -> Json:
        """Verify the store's files against their checksums, and list the `faults`."""
        with showing(self._context.progress):
            begin(self._context.progress, "reading the store")
            return check(Store(self._context.location, self.namespace))

    def gc(self, *, keep: int = 1, confirm: Callable[[Json], bool] = lambda _: False) -> Json:
        """Delete what the last `keep` versions do not need, if `confirm` agrees to the plan.

        It collects in every namespace, unless the ensemble was opened with one.
        """
        self._context.check_writable()
        with showing(self._context.progress):
            begin(self._context.progress, "reading the store")
            return collect(self._context.store, keep, confirm, everywhere=not self._is_confined)

    def learn(self, *data: Any, **options: Any) -> list[TaskRecord]:
        """Learn each argument as a task, in order: a path, "NAME=PATH", or {name: path or dataset}.

        It takes the options of `iter_learn`, and returns the new tasks.
        """
        return list(self.iter_learn(*data, **options))

    def iter_learn(
        self,
        *data: Any,
        inbox: Location | None = None,
        confirm: Confirm = decline,
        warn: Warn = ignore,
        **options: Any,
    ) -> Iterator[TaskRecord]:
        """Like `learn`, but yield each task as it is committed. All data is checked first.

        `inbox` takes the place of the data: all that is labelled there is learned, and cleared.
        `confirm` is asked before an old task loses inputs, classes or most of its samples. `warn`
        is given each warning about the data before any training. The other options are the fields
        of LearnOptions.
        """
        parsed = LearnOptions.parse(options)
        if inbox is None:
            learned = learn_tasks(self._context, name_tasks(data), parsed, confirm, warn)
        elif data:
            raise ExpertGateError(f"Give data or {option('inbox')}, not both.", "invalid_option")
        else:
            learned = learn_inbox(self._context, inbox, parsed, confirm, warn)
        return shown(learned, self._context.progress)

    def predict(self, *inputs: Any, **options: Any) -> list[PredictionRecord]:
        """Return a record for each input, in order. It takes the options of `iter_predict`."""
        return list(self.iter_predict(*inputs, **options))

    def iter_predict(
        self,
        *inputs: Any,
        text: str | Iterable[str] | None = None,
        task: str | Iterable[str] | None = None,
        reject: bool = True,
        reject_rate: float | None = None,
        top_k: int | None = None,
        pictures: bool = False,
        workers: int | None = None,
        gpu: bool | None = None,
        **reading: Any,
    ) -> Iterator[PredictionRecord]:
        """Yield a record for each input, in order, without holding them all in memory.

        For a text store, `text` is one text or several, and so is an input that is a list.
        `pictures` adds the slow ones, such as heat maps.

        `task` is one name or several: only their gates compete. An input can still be unknown,
        unless `reject` is false; `reject_rate` is the share of familiar inputs that may be. `top_k`
        lists that many answers. `workers` distributes the inputs with Ray Data. The other options
        are the fields of ReadOptions.
        """
        context = self._context.on_cpu if gpu is False else self._context
        snapshot = context.snapshot()
        snapshot.check_not_empty()
        named = [task] if isinstance(task, str) else list(task or ())
        if task is not None and not named:
            raise ExpertGateError(
                "The list of tasks is empty. Name some, or leave `task` out.", "invalid_option"
            )
        for name in named:
            snapshot.task(name)
        asked = PredictOptions.parse(
            {
                "task": named,
                "reject": reject,
                "reject_rate": reject_rate,
                "top_k": top_k,
                "pictures": pictures,
            }
        )
        asked.check(snapshot)
        from orchestrator.gating.routes import as_candidates

        as_candidates(named)  # refuses too many, before any work starts
        with ExitStack() as stack:
            workload = find_workload(context.store.manifest.workload)
            options = ReadOptions.parse(reading)
            stack.enter_context(showing(context.progress))
            staging = stack.enter_context(staged(workload, options, context.progress))
            samples = staging.inputs(workload, sources_of(workload, inputs, text))
            if workers is None:
                if gpu:
                    context.check_gpu()
                predictor = stack.enter_context(context.predictor())
                records = predictor.stream(samples, asked)
            else:
                from orchestrator.inference.bulk import BulkPrediction

                planned = stack.enter_context(context.workers(workers, gpu))
                stack.enter_context(context.gate_pool(planned.gpu_share > 0))
                bulk = BulkPrediction(
                    self.path, snapshot.version, context.gate_actors, asked, planned
                )
                records = bulk.stream(samples, context.progress)
            advance = begin(context.progress, "predicting")
            for record in records:
                advance(1)
                record["input"] = staging.original(record["input"])
                if "error" in record:
                    record["error"] = staging.original(record["error"])
                yield record

    def discover(
        self,
        *inputs: Any,
        output: str | os.PathLike[str] | None = None,
        groups: int | None = None,
        warn: Warn = ignore,
        **reading: Any,
    ) -> list[GroupRecord]:
        """Group the inputs that the ensemble does not know. They are as for `predict`, or an inbox.

        `output` is a new folder, which gets a folder for each group. `groups` asks for about that
        many. `warn` is given the name and the error of each input that cannot be read.
        """
        from orchestrator.discovery.discover import discover

        folder = None if output is None else Path(output).expanduser()
        options = ReadOptions.parse(reading)
        sources = sources_of(find_workload(self._context.store.manifest.workload), inputs)
        with showing(self._context.progress):
            return discover(self._context, sources, folder, groups, options, warn)

    def evaluate(
        self, *data: Any, against: int | None = None, max_drop: float | None = None, **reading: Any
    ) -> Metrics:
        """Predict each task's test data, named as for `learn`, and return the metrics.

        `against` adds a comparison with that version, which lists as `failed` each task whose
        accuracy has fallen by more than `max_drop`.
        """
        if max_drop is not None and (against is None or not 0 <= max_drop < 1):
            raise ExpertGateError(
                f"{option('max_drop')} is a fraction, such as 0.01, and needs {option('against')}.",
                "invalid_option",
            )
        evaluation, comparison = self._evaluate(data, reading, against, max_drop)
        metrics = evaluation.metrics()
        return {**metrics, "against": comparison} if comparison else metrics

    def report(
        self,
        *data: Any,
        output: str | os.PathLike[str] = "report.html",
        against: int | None = None,
        **reading: Any,
    ) -> Path:
        """Write an HTML report, and return its path. Test data adds accuracy and routing to it."""
        check_output_file(path := Path(output), ".html", ".htm")
        snapshot = self._context.snapshot()
        snapshot.check_not_empty()
        from orchestrator.evaluation.report import illustrate, render_report

        own = [] if self.namespace == DEFAULT_NAMESPACE else [self.namespace]
        store = {"name": ": ".join([Path(self.path).name, *own]), **self.describe()}
        is_measured = data or against is not None
        evaluation, comparison = (
            self._evaluate(data, reading, against) if is_measured else (None, None)
        )
        figures = illustrate(self._context.store, snapshot, evaluation)
        page = render_report(store, snapshot, evaluation, comparison, figures)
        path.write_text(page, "utf-8", "replace")
        return path

    def export(self, task: str, *, output: str | os.PathLike[str]) -> Json:
        """Write one task to an ONNX file that needs no torch or Ray, and return its metadata."""
        check_output_file(path := Path(output).expanduser(), ".onnx")
        (snapshot := self._context.snapshot()).task(task)
        with showing(self._context.progress):
            begin(self._context.progress, f"{task}: exporting")
            from orchestrator.inference.export import export

            return {"output": str(path), **export(self._context.store, snapshot, task, path)}

    @contextmanager
    def serve(self, host: str = "127.0.0.1", port: int = 8000, **options: Any) -> Iterator[str]:
        """Run the HTTP server for a block, and provide its URL.

        It serves every namespace. This one answers the requests that name none. The options are the
        fields of ServeSettings.
        """
        context = self._context
        defaults = {
            "at": context.at,
            "gate_actors": context.gate_actors,
            "namespace": self.namespace,
        }
        if options.get("inbox") is not None:
            options["inbox"] = str(resolve(options["inbox"]))
        settings = ServeSettings.parse(defaults | options | {"store": str(self.path)})
        from orchestrator.serving.server import (
            check_settings,
            claimed_cluster,
            claimed_port,
            running,
        )
        from orchestrator.serving.sizing import acquire_replicas

        check_settings(settings, host)
        with (
            showing(context.progress),
            claimed_port(host, port) as port,
            context.connected(),
            claimed_cluster(),
        ):
            plan = acquire_replicas(settings, context.progress)
            with (
                context.gate_pool(plan.gpus > 0),
                running(settings, plan, host, port, context.progress) as url,
            ):
                clear_bar(context.progress)
                yield url

    @contextmanager
    def connect(self) -> Iterator[Self]:
        """Keep Ray connected for a block of calls, which then route through the gate actors."""
        with showing(self._context.progress), self._context.gate_pool():
            clear_bar(self._context.progress)
            yield self

    def _entry(self, made: Snapshot) -> HistoryRecord:
        return self._context.store.describe_change(made.version.number)

    def _evaluate(
        self, data: tuple[Any, ...], reading: Json, against: int | None, drop: float | None = None
    ) -> tuple[Evaluation, Comparison | None]:
        context, options, named = self._context, ReadOptions.parse(reading), name_tasks(data)
        for name in named:
            context.snapshot().task(name, "; name the data with NAME=PATH")
        if against is not None:
            context.store.check_not_collected(against)
        workload = find_workload(context.store.manifest.workload)
        with (
            showing(context.progress),
            context.predictor() as predictor,
            staged(workload, options, context.progress) as staging,
        ):
            from orchestrator.evaluation.comparison import compare
            from orchestrator.evaluation.metrics import evaluate

            local = {name: staging.local(source) for name, source in named.items()}
            other = None if against is None else predictor.at(context.store.snapshot(against))
            evaluation, baseline = evaluate(predictor, local, context.progress, other)
            evaluation.rename_samples(staging.original)
        return evaluation, compare(evaluation, baseline, drop) if baseline else None


class Classes:
    """Edits a task's classes, with no data. Each method returns the new entry of `history`."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def rename(self, task: str, old: str, new: str, *, confirm: Confirm = decline) -> HistoryRecord:
        """Rename a class. If another has the new name, and `confirm` agrees, merge the two."""
        return self._edit(task, old, new, confirm)

    def drop(self, task: str, name: str, *, confirm: Confirm = decline) -> HistoryRecord:
        """Forget a class, if `confirm` agrees."""
        return self._edit(task, name, None, confirm)

    def _edit(self, task: str, old: str, new: str | None, confirm: Confirm) -> HistoryRecord:
        made = edit_class(self._context, task, old, new, confirm)
        return self._context.store.describe_change(made.version.number)


class Keys:
    """Manages the API keys of a store's servers, which follow a change within seconds."""

    def __init__(self, context: Context, is_confined: bool) -> None:
        self._context, self._is_confined = context, is_confined

    def add(self, namespace: str | None = None) -> NewKey:
        """Make a key that reaches one namespace. It cannot be read again."""
        self._context.check_writable()
        name = self._context.namespace if namespace is None else check_namespace(namespace)
        return self._ring().add(name)

    def list(self) -> list[KeyRecord]:
        """List the keys: all of them, unless the ensemble was opened with a namespace."""
        keys, own = self._ring().records(), self._context.namespace
        return [key for key in keys if key["namespace"] == own or not self._is_confined]

    def revoke(self, key_id: str) -> KeyRecord:
        """Stop a key for good."""
        self._context.check_writable()
        return self._ring().revoke(key_id)

    def _ring(self) -> KeyRing:
        return KeyRing(self._context.store.files)
