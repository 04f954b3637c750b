"""The commands that predict: `predict`, `discover`, `evaluate`, `report`, `serve` and `export`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, BinaryIO

import typer
from typer import Argument, Option

from orchestrator.cli import display, terminal
from orchestrator.cli.options import (
    DEFAULT_STORE,
    Address,
    Against,
    AsClass,
    AsJson,
    At,
    Columns,
    Data,
    Exclude,
    GateActors,
    Gpu,
    Images,
    Namespace,
    StorePath,
    read_options,
)
from orchestrator.cli.output import PictureFolder, check_output, write_records
from orchestrator.cli.progress import ProgressDisplay
from orchestrator.ensemble import Ensemble
from orchestrator.schemas import PredictionRecord
from orchestrator.serving.settings import CACHE_MB, INBOX_DAYS, INBOX_MB, TIMEOUT
from orchestrator.store.files import files_at
from orchestrator.store.keys import KeyRing
from workloads.base import MAX_TOP_K
from workloads.registry import find_workload


def predict(
    inputs: Annotated[
        list[str] | None,
        Argument(help="Files, folders, zips or tables. For texts, - is standard input."),
    ] = None,
    text: Annotated[
        list[str] | None,
        Option("--text", metavar="TEXT", help="A text to answer. May be repeated."),
    ] = None,
    task: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Route among these tasks only. May be repeated."),
    ] = None,
    reject: Annotated[
        bool, Option(help="Call an input unknown if its best gate does not recognise it.")
    ] = True,
    reject_rate: Annotated[
        float | None,
        Option(min=0, max=1, metavar="F", help="The share of familiar inputs to call unknown."),
    ] = None,
    top_k: Annotated[
        int | None, Option(min=1, max=MAX_TOP_K, metavar="K", help="List the K likeliest answers.")
    ] = None,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="Write to a .jsonl, .csv or .parquet file.")
    ] = None,
    pictures: Annotated[
        Path | None, Option(metavar="DIR", help="Write the answers' pictures to this new folder.")
    ] = None,
    columns: Columns = None,
    exclude: Exclude = None,
    images: Images = None,
    workers: Annotated[
        int | None, Option(min=1, metavar="N", help="Spread the inputs over N Ray Data workers.")
    ] = None,
    gpu: Gpu = None,
    store: StorePath = DEFAULT_STORE,
    namespace: Namespace = None,
    at: At = None,
    address: Address = None,
    gate_actors: GateActors = None,
    as_json: AsJson = False,
) -> None:
    """Route each input to an expert, and answer it."""
    if output:
        check_output(output, inputs or [])
    folder = PictureFolder(pictures) if pictures else None
    failed = False

    def records() -> Iterator[PredictionRecord]:
        nonlocal failed
        answers = ensemble.iter_predict(
            *sources,
            text=text or None,
            task=task or None,
            reject=reject,
            reject_rate=reject_rate,
            top_k=top_k,
            pictures=folder is not None,
            workers=workers,
            gpu=gpu,
            **read_options(columns, exclude, images),
        )
        for record in folder.write(answers) if folder else answers:
            failed |= "error" in record
            if "error" in record and (output or not as_json):
                with progress.paused():
                    display.failed_input(record)
            yield record

    with ProgressDisplay(shown=output is not None) as progress:
        ensemble = Ensemble.open(
            store,
            namespace=namespace,
            at=at,
            address=address,
            gate_actors=gate_actors,
            progress=progress,
        )
        workload = ensemble.describe()["workload"]
        sources = _sources(inputs or [], bool(text), find_workload(workload).takes_text)
        if folder:
            folder.check_workload(workload)
        if output:
            write_records(records(), output)
        else:
            for record in records():
                show = partial(display.prediction, as_paths=pictures is not None)
                (terminal.json if as_json else show)(record)
    if folder and not failed:
        folder.check_written()
    raise typer.Exit(int(failed))


def _sources(inputs: list[str], has_text: bool, takes_text: bool) -> list[str | BinaryIO]:
    """Texts come from standard input if it is named, or if it is piped and nothing else is."""
    if not (inputs or has_text):
        if not takes_text or sys.stdin.isatty():
            raise typer.BadParameter("Give files, folders or tables; or --text, for a text store.")
        inputs = ["-"]
    return [sys.stdin.buffer if takes_text and each == "-" else each for each in inputs]


def export(
    task: Annotated[str, Argument(help="An image task.")],
    output: Annotated[Path, Option(metavar="FILE.onnx")],
    store: StorePath = DEFAULT_STORE,
    namespace: Namespace = None,
    at: At = None,
    as_json: AsJson = False,
) -> None:
    """Write one task to a file that runs with ONNX Runtime alone."""
    with ProgressDisplay() as progress:
        ensemble = Ensemble.open(store, namespace=namespace, at=at, progress=progress)
        exported = ensemble.export(task, output=output)
    (terminal.json if as_json else display.exported)(exported)


def discover(
    inputs: Annotated[list[str], Argument(help="An inbox, or files, folders, zips or tables.")],
    output: Annotated[
        Path | None, Option(metavar="DIR", help="Copy each group to a folder in this new one.")
    ] = None,
    groups: Annotated[
        int | None, Option(min=1, metavar="N", help="About how many. Default: by their distances.")
    ] = None,
    columns: Columns = None,
    exclude: Exclude = None,
    images: Images = None,
    store: StorePath = DEFAULT_STORE,
    namespace: Namespace = None,
    at: At = None,
    address: Address = None,
    gate_actors: GateActors = None,
    as_json: AsJson = False,
) -> None:
    """Group the inputs that the ensemble does not know, and say what each group looks like."""
    with ProgressDisplay() as progress:

        def warn(name: str, error: str) -> None:
            with progress.paused():
                display.unreadable(name, error)

        ensemble = Ensemble.open(
            store,
            namespace=namespace,
            at=at,
            address=address,
            gate_actors=gate_actors,
            progress=progress,
        )
        reading = read_options(columns, exclude, images)
        found = ensemble.discover(*inputs, output=output, groups=groups, warn=warn, **reading)
    (terminal.json if as_json else partial(display.groups, output=output))(found)


def evaluate(
    data: Data,
    against: Against = None,
    max_drop: Annotated[
        float | None,
        Option(min=0, metavar="F", help="Fail if a task's accuracy has fallen by more, as 0.01."),
    ] = None,
    columns: Columns = None,
    exclude: Exclude = None,
    as_class: AsClass = None,
    images: Images = None,
    store: StorePath = DEFAULT_STORE,
    namespace: Namespace = None,
    at: At = None,
    address: Address = None,
    gate_actors: GateActors = None,
    as_json: AsJson = False,
) -> None:
    """Route every test sample on its own, with no task name, and measure the answers."""
    with ProgressDisplay() as progress:
        ensemble = Ensemble.open(
            store,
            namespace=namespace,
            at=at,
            address=address,
            gate_actors=gate_actors,
            progress=progress,
        )
        reading = read_options(columns, exclude, images, as_class)
        metrics = ensemble.evaluate(*data, against=against, max_drop=max_drop, **reading)
    (terminal.json if as_json else display.evaluation)(metrics)
    if "against" in metrics and (failed := metrics["against"]["failed"]):
        terminal.fail(f"Accuracy has fallen by more than {max_drop:g} in: {', '.join(failed)}.")
        raise typer.Exit(1)


def report(
    data: Annotated[list[str] | None, Argument(help="Test data, as for `evaluate`.")] = None,
    output: Annotated[Path, Option(metavar="FILE.html")] = Path("report.html"),
    against: Against = None,
    columns: Columns = None,
    exclude: Exclude = None,
    as_class: AsClass = None,
    images: Images = None,
    store: StorePath = DEFAULT_STORE,
    namespace: Namespace = None,
    at: At = None,
    address: Address = None,
    gate_actors: GateActors = None,
    as_json: AsJson = False,
) -> None:
    """Draw the ensemble in one HTML file: parents, relatedness and, given data, its accuracy."""
    with ProgressDisplay() as progress:
        ensemble = Ensemble.open(
            store,
            namespace=namespace,
            at=at,
            address=address,
            gate_actors=gate_actors,
            progress=progress,
        )
        reading = read_options(columns, exclude, images, as_class)
        written = ensemble.report(*data or (), output=output, against=against, **reading)
    (terminal.json if as_json else display.report_written)({"report": str(written)})


def serve(
    host: Annotated[str, Option(help="Any but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    replicas: Annotated[int, Option(min=1, metavar="N", help="The fewest replicas.")] = 1,
    max_replicas: Annotated[
        int | None, Option(min=1, metavar="N", help="Under load. Default: one a GPU, or a node.")
    ] = None,
    gpus: Annotated[
        float | None,
        Option(
            min=0, max=1, metavar="SHARE", help="Of a GPU, for each replica. Default: spread them."
        ),
    ] = None,
    cache_mb: Annotated[
        int, Option(min=1, metavar="N", help="Memory for experts, in each replica.")
    ] = CACHE_MB,
    timeout: Annotated[float, Option(metavar="SECONDS", help="For a request.")] = TIMEOUT,
    inbox: Annotated[
        str | None,
        Option(metavar="PLACE", help="Keep unknown and doubtful inputs in this folder or bucket."),
    ] = None,
    inbox_mb: Annotated[
        int, Option(min=1, metavar="N", help="The inbox's size, for each namespace.")
    ] = INBOX_MB,
    inbox_days: Annotated[
        float, Option(metavar="DAYS", help="How long the inbox keeps an input.")
    ] = INBOX_DAYS,
    store: StorePath = DEFAULT_STORE,
    namespace: Namespace = None,
    at: At = None,
    address: Address = None,
    gate_actors: GateActors = None,
    as_json: AsJson = False,
) -> None:
    """Serve every namespace over HTTP with Ray Serve, until Ctrl-C. It follows the store."""
    sizes = {"replicas": replicas, "max_replicas": max_replicas, "gpus": gpus, "cache_mb": cache_mb}
    keeping = {"inbox": inbox, "inbox_mb": inbox_mb, "inbox_days": inbox_days}
    with ProgressDisplay() as progress:
        ensemble = Ensemble.open(
            store,
            namespace=namespace,
            at=at,
            address=address,
            gate_actors=gate_actors,
            progress=progress,
        )
        with (
            ensemble.serve(host, port, timeout=timeout, **sizes, **keeping) as url,
            suppress(KeyboardInterrupt),
        ):
            progress.close()
            from orchestrator.serving.client import watch
            from orchestrator.serving.http.auth import api_key

            needs_key = bool(api_key()) or KeyRing(files_at(store)).is_required
            started = {"url": url, "key": needs_key, "inbox": inbox}
            (terminal.json if as_json else display.server_started)(started)
            for health in watch(url):
                display.health(health, ensemble.namespace)
