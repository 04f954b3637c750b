"""The commands."""

import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from types import FrameType
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from orchestrator.cli import display
from orchestrator.cli.options import (
    DEFAULT_STORE,
    Address,
    AsJson,
    At,
    Data,
    GateActors,
    Gpu,
    StorePath,
)
from orchestrator.cli.output import check_output, write_records
from orchestrator.cli.status import Status
from orchestrator.cli.submit import checked
from orchestrator.ensemble import Ensemble
from orchestrator.serving.settings import CACHE_MB, TIMEOUT
from workloads.base import Json
from workloads.errors import ExpertGateError
from workloads.registry import DEFAULT_WORKLOAD

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def main() -> None:
    signal.signal(signal.SIGTERM, _as_ctrl_c)
    try:
        app(prog_name="expertgate")
    except ExpertGateError as error:
        display.fail(str(error))
        sys.exit(1)
    except OSError as error:
        display.fail(f"{error}. Check the path, its permissions and the free space.")
        sys.exit(1)


def _as_ctrl_c(number: int, frame: FrameType | None) -> None:
    """Whoever handles Ctrl-C just now knows how to clean up."""
    handler = signal.getsignal(signal.SIGINT)
    (handler if callable(handler) else signal.default_int_handler)(number, frame)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(version("expert-gate"))
        raise typer.Exit


@app.callback()
def expertgate(
    _: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Learn tasks one after another without their old data, and answer for all of them."""


@app.command()
def demo(
    store: Annotated[
        str | None,
        Option(
            envvar="EXPERTGATE_STORE", metavar="PATH", help="A new store. Default: expertgate-demo."
        ),
    ] = None,
    address: Address = None,
    as_json: AsJson = False,
) -> None:
    """Learn three small tasks, evaluate them, serve them, and query the server."""
    from orchestrator.demo import run_demo

    with Status() as status:
        for stage, result in run_demo(store, address, status):
            with status.paused():
                if as_json:
                    display.json({stage: result})
                else:
                    display.DEMO_STAGES[stage](result)


@app.command()
def init(
    workload: Annotated[str, Option(metavar="NAME", help="The kind of expert.")] = DEFAULT_WORKLOAD,
    backbone: Annotated[
        str | None,
        Option(metavar="NAME", help="A timm name, or torchvision:NAME. Default: DINOv2 ViT-S/14."),
    ] = None,
    image_size: Annotated[
        int | None, Option(min=28, max=1024, metavar="N", help="In pixels. Default: 224.")
    ] = None,
    weights: Annotated[
        Path | None, Option(metavar="FILE", help="The backbone's weights, in place of a download.")
    ] = None,
    preset: Annotated[
        str | None, Option(metavar="paper", help="Use the method as it was published.")
    ] = None,
    store: StorePath = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """Create a store. Optional: `learn` creates one with the defaults."""
    options = {"backbone": backbone, "image_size": image_size, "weights": weights, "preset": preset}
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    with Status() as status:
        ensemble = Ensemble.create(store, workload=workload, progress=status, **given)
    (display.json if as_json else display.created)(ensemble.describe())


@app.command()
def learn(
    data: Data,
    depth: Annotated[
        int | None,
        Option(
            min=0, metavar="N", help="Blocks to tune; 0 is a head only. Default: by validation."
        ),
    ] = None,
    parent: Annotated[
        str | None, Option(metavar="TASK", help="The expert to start from. Default: most related.")
    ] = None,
    transfer: Annotated[
        Literal["auto", "lwf", "finetune"], Option(help="auto decides by relatedness.")
    ] = "auto",
    tune: Annotated[
        int, Option(min=1, metavar="N", help="Try N ways to train with Ray Tune; keep the best.")
    ] = 1,
    workers: Annotated[
        int, Option(min=1, metavar="N", help="That extract features and train, side by side.")
    ] = 1,
    gpu: Gpu = None,
    replace: Annotated[
        bool, Option("--replace", help="Let a task take the place of one with its name.")
    ] = False,
    yes: Annotated[bool, Option("--yes", help="Replace even if classes would be lost.")] = False,
    store: StorePath = DEFAULT_STORE,
    address: Address = None,
    gate_actors: GateActors = None,
    as_json: AsJson = False,
) -> None:
    """Learn each DATA as a task, in order."""
    with Status() as status:
        ensemble = Ensemble(store, address=address, gate_actors=gate_actors, progress=status)
        options: Json = {"depth": depth, "parent": parent, "transfer": transfer, "tune": tune}
        options |= {"workers": workers, "gpu": gpu}

        def confirm(loss: str) -> bool:
            with status.paused():
                return yes or display.confirm(loss)

        for task in ensemble.iter_learn(*data, replace=replace, confirm=confirm, **options):
            with status.paused():
                (display.json if as_json else display.learned)(task)
                display.warnings(task)


@app.command()
def predict(
    inputs: Annotated[list[str], Argument(help="Files, folders or Parquet.")],
    task: Annotated[
        str | None, Option(metavar="NAME", help="Skip the gates, and ask this task's expert.")
    ] = None,
    reject: Annotated[
        bool, Option(help="Call an input unknown if its best gate does not recognise it.")
    ] = True,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="Write to a .jsonl, .csv or .parquet file.")
    ] = None,
    workers: Annotated[
        int | None, Option(min=1, metavar="N", help="Spread the inputs over N Ray Data workers.")
    ] = None,
    gpu: Gpu = None,
    store: StorePath = DEFAULT_STORE,
    at: At = None,
    address: Address = None,
    gate_actors: GateActors = None,
    as_json: AsJson = False,
) -> None:
    """Route each input to an expert, and answer it."""
    if output:
        check_output(output, inputs)
    failed = False

    def records() -> Iterator[Json]:
        nonlocal failed
        for record in ensemble.iter_predict(
            *inputs, task=task, reject=reject, workers=workers, gpu=gpu
        ):
            failed |= "error" in record
            if "error" in record and (output or not as_json):
                with status.paused():
                    display.failed_input(record)
            yield record

    with Status(shown=output is not None) as status:
        ensemble = Ensemble.open(
            store, at=at, address=address, gate_actors=gate_actors, progress=status
        )
        if output:
            write_records(records(), output)
        else:
            for record in records():
                (display.json if as_json else display.prediction)(record)
    raise typer.Exit(int(failed))


@app.command()
def evaluate(
    data: Data,
    store: StorePath = DEFAULT_STORE,
    at: At = None,
    address: Address = None,
    gate_actors: GateActors = None,
    as_json: AsJson = False,
) -> None:
    """Route every test sample on its own, with no task name, and measure the answers."""
    with Status() as status:
        ensemble = Ensemble.open(
            store, at=at, address=address, gate_actors=gate_actors, progress=status
        )
        metrics = ensemble.evaluate(*data)
    (display.json if as_json else display.evaluation)(metrics)


@app.command()
def report(
    data: Annotated[list[str] | None, Argument(help="Test data, as for `evaluate`.")] = None,
    output: Annotated[Path, Option(metavar="FILE.html")] = Path("report.html"),
    store: StorePath = DEFAULT_STORE,
    at: At = None,
    address: Address = None,
    gate_actors: GateActors = None,
    as_json: AsJson = False,
) -> None:
    """Draw the ensemble in one HTML file: parents, relatedness and, given data, its accuracy."""
    with Status() as status:
        ensemble = Ensemble.open(
            store, at=at, address=address, gate_actors=gate_actors, progress=status
        )
        written = ensemble.report(*data or (), output=output)
    (display.json if as_json else display.reported)({"report": str(written)})


@app.command()
def tasks(store: StorePath = DEFAULT_STORE, at: At = None, as_json: AsJson = False) -> None:
    """List the tasks, with each one's parent and method."""
    (display.json if as_json else display.tasks)(Ensemble.open(store, at=at).tasks())


@app.command()
def history(store: StorePath = DEFAULT_STORE, as_json: AsJson = False) -> None:
    """List the store's versions, and what made each."""
    (display.json if as_json else display.history)(Ensemble.open(store).history())


@app.command()
def remove(
    task: Annotated[str, Argument(help="The task's name.")],
    store: StorePath = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """Take a task out of the ensemble. Its children stay whole, and `rollback` brings it back."""
    (display.json if as_json else display.changed)(Ensemble.open(store).remove(task))


@app.command()
def rollback(
    number: Annotated[int, Argument(min=0, metavar="N", help="A version that `history` lists.")],
    store: StorePath = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """Make a new version of the store that equals version N."""
    (display.json if as_json else display.changed)(Ensemble.open(store).rollback(number))


@app.command()
def serve(
    host: Annotated[str, Option(help="Any but loopback needs EXPERTGATE_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    replicas: Annotated[int, Option(min=1, metavar="N", help="The fewest replicas.")] = 1,
    max_replicas: Annotated[
        int | None, Option(min=1, metavar="N", help="Under load. Default: one a GPU, or a node.")
    ] = None,
    gpus: Annotated[
        float | None,
        Option(min=0, max=1, metavar="SHARE", help="Of a GPU, for each replica. Default: 0.25."),
    ] = None,
    cache_mb: Annotated[
        int, Option(min=1, metavar="N", help="Memory for experts, in each replica.")
    ] = CACHE_MB,
    timeout: Annotated[float, Option(metavar="SECONDS", help="For a request.")] = TIMEOUT,
    store: StorePath = DEFAULT_STORE,
    at: At = None,
    address: Address = None,
    gate_actors: GateActors = None,
    as_json: AsJson = False,
) -> None:
    """Serve the ensemble over HTTP with Ray Serve, until Ctrl-C. It follows the store."""
    sizes = {"replicas": replicas, "max_replicas": max_replicas, "gpus": gpus, "cache_mb": cache_mb}
    with Status() as status:
        ensemble = Ensemble.open(
            store, at=at, address=address, gate_actors=gate_actors, progress=status
        )
        with (
            ensemble.serve(host, port, timeout=timeout, **sizes) as url,
            suppress(KeyboardInterrupt),
        ):
            status.close()
            from orchestrator.serving.client import watch
            from orchestrator.serving.guards import api_key

            (display.json if as_json else display.serving)({"url": url, "key": bool(api_key())})
            for health in watch(url):
                display.health(health)


@app.command()
def submit(
    context: typer.Context,
    command: Annotated[list[str], Argument(help="After --, such as: learn DATA --store URL.")],
    address: Annotated[
        str,
        Option(
            envvar=["RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"], metavar="URL", help="Ray's dashboard."
        ),
    ] = "http://127.0.0.1:8265",
    detach: Annotated[bool, Option("--detach", help="Print the job's id, and leave it.")] = False,
    as_json: AsJson = False,
) -> None:
    """Run a command as a Ray job, follow its log, and exit as it does."""
    environment = checked(context.parent, command)
    from orchestrator.runtime.jobs import Job

    job = Job(address, command, environment)
    if detach:
        (display.json if as_json else display.submitted)({"job": job.id})
        return
    try:
        raise typer.Exit(job.follow(lambda text: print(text, end="", flush=True)))
    except KeyboardInterrupt:
        display.fail(f"The job runs on. To end it: ray job stop --address {address} {job.id}")
        raise
