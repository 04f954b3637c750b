"""python -m benchmarks NAME --data DIR [--json]

Each command imports its own modules, since `gpu` has to run where Ray is not installed.
"""

import json
import tempfile
from collections.abc import Callable
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from benchmarks.speed.bench import Bench
from benchmarks.tables import Tables, markdown
from orchestrator.cli.progress import ProgressDisplay
from orchestrator.progress import Progress

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

Data = Annotated[Path, Option(exists=True, help="Holds images, cifar100, pacs, text and video.")]
Learned = Annotated[Path | None, Option(help="The store of the 14 tasks; learned if absent.")]
AsJson = Annotated[bool, Option("--json")]


class Part(StrEnum):
    DOMAINS = "domains"
    CIFAR = "cifar"
    LETTERS = "letters"
    CARS = "cars"
    FEW_SHOT = "few-shot"
    SIBLINGS = "siblings"
    LEFT_OUT_CLASSES = "left-out-classes"
    BATCH_SIZE = "batch-size"
    GROWTH = "growth"
    DISCOVERY = "discovery"
    FORGETTING = "forgetting"
    PAPER = "paper"
    TRANSFER = "transfer"
    DEFAULT_SIZE = "default-size"


class TextPart(StrEnum):
    ACCURACY = "accuracy"
    OUT_OF_SCOPE = "out-of-scope"
    OTHER_TASKS = "other-tasks"
    KLDA = "klda"
    SETFIT = "setfit"
    SPEED = "speed"


class Kind(StrEnum):
    VIDEO = "video"
    FACTORS = "factors"
    THOUGHTS = "thoughts"


@app.callback()
def benchmarks() -> None:
    """Measure Expert Gate."""


@app.command()
def accuracy(
    data: Data,
    part: Annotated[list[Part] | None, Option(help="Run only these. Default: all.")] = None,
    keep: Annotated[Path | None, Option(help="Leave the stores in this new folder.")] = None,
    order: Annotated[list[int] | None, Option(help="Class orders. Default: 0, 1 and 2.")] = None,
    only: Annotated[list[str] | None, Option(help="Of `growth`: these tasks or tables.")] = None,
    ray: Annotated[bool, Option(help="Learn the streams through Ray, as a user does.")] = True,
    peers: Annotated[bool, Option(help="Run the other methods on each stream too.")] = True,
    as_json: AsJson = False,
) -> None:
    """Accuracy, forgetting, rejection and transfer, beside other methods that keep no old data."""
    from benchmarks.accuracy import forgetting, lifelong, paper, small_tasks, transfer
    from benchmarks.accuracy.batch_size import batch_size
    from benchmarks.accuracy.discovery import discovery
    from benchmarks.accuracy.growth import growth

    look_alikes = partial(lifelong.look_alikes, use_ray=ray, peers=peers, orders=order or range(3))
    parts: dict[Part, Callable[[Path, Path, Progress], Tables]] = {
        Part.DOMAINS: partial(lifelong.domains, use_ray=ray, peers=peers),
        **{name: partial(look_alikes, name) for name in (Part.CIFAR, Part.LETTERS, Part.CARS)},
        Part.FEW_SHOT: small_tasks.few_shot,
        Part.SIBLINGS: small_tasks.siblings,
        Part.LEFT_OUT_CLASSES: small_tasks.left_out_classes,
        Part.BATCH_SIZE: batch_size,
        Part.GROWTH: partial(growth, names=only),
        Part.DISCOVERY: discovery,
        Part.FORGETTING: forgetting.forgetting,
        Part.PAPER: paper.paper,
        Part.TRANSFER: transfer.transfer,
        Part.DEFAULT_SIZE: lifelong.default_size,
    }
    tables: Tables = {}
    with tempfile.TemporaryDirectory() as scratch, ProgressDisplay() as status:
        for name in part or Part:
            tables |= parts[name](data, Path(keep or scratch, name), status)
    _print(tables, as_json)


@app.command()
def text(
    data: Data,
    part: Annotated[list[TextPart] | None, Option(help="Run only these. Default: all.")] = None,
    keep: Annotated[Path | None, Option(help="Keep the stores in this folder, for reuse.")] = None,
    backbone: Annotated[str | None, Option(help="Another encoder than the default.")] = None,
    as_json: AsJson = False,
) -> None:
    """CLINC150 and Banking77 beside KLDA and SetFit, and speed beside the bare encoder."""
    from benchmarks.text.parts import TextBench
    from workloads.text.pretrained import DEFAULT_ENCODER

    tables: Tables = {}
    with tempfile.TemporaryDirectory() as scratch, ProgressDisplay() as status:
        bench = TextBench(data, keep or Path(scratch), backbone or DEFAULT_ENCODER, status)
        for name in part or TextPart:
            tables |= getattr(bench, name.name.lower())()
    _print(tables, as_json)


@app.command()
def throughput(
    data: Data,
    store: Learned = None,
    cifar: Annotated[bool, Option("--cifar", help="Use CIFAR-100 as ten tasks.")] = False,
    as_json: AsJson = False,
) -> None:
    """Bulk `predict`, beside the bare backbone and Avalanche's ExpertGate."""
    from benchmarks.speed import throughput as bulk

    _print(_timed(bulk.throughput, data, store, cifar), as_json)


@app.command()
def serving(data: Data, store: Learned = None, as_json: AsJson = False) -> None:
    """Rate and latency over HTTP, beside the textbook design on LitServe."""
    from benchmarks.speed import serving as http

    _print(_timed(http.speed, data, store), as_json)


@app.command()
def endurance(data: Data, store: Learned = None, as_json: AsJson = False) -> None:
    """The server's memory over 10,000 requests to more experts than it holds."""
    from benchmarks.speed import serving as http

    _print(_timed(http.memory, data, store), as_json)


@app.command()
def scale(
    data: Data,
    store: Learned = None,
    tasks: Annotated[list[int] | None, Option(help="Default: 10,000 and 100,000.")] = None,
    as_json: AsJson = False,
) -> None:
    """Speed and memory among synthetic tasks. It needs 20 GB in the temporary folder."""
    from benchmarks.accuracy.streams import pacs
    from benchmarks.scale import growth

    with tempfile.TemporaryDirectory() as scratch:
        new_task, sizes = pacs(data)["photo"].train, sorted(tasks or growth.SIZES)
        measure = partial(growth.scale, scratch=Path(scratch), new_task=new_task, sizes=sizes)
        _print(_timed(measure, data, store), as_json)


@app.command()
def log(
    store: Annotated[Path, Option(exists=True, help="Its tasks' records are repeated.")],
    bucket: Annotated[str | None, Option(help="An empty s3:// prefix to fill too.")] = None,
    as_json: AsJson = False,
) -> None:
    """Opening, listing and following a store of 100,000 versions."""
    from benchmarks.scale.long_log import long_log

    _print(_in_scratch(partial(long_log, bucket=bucket), store), as_json)


@app.command()
def sweep(
    data: Data,
    only: Annotated[list[str] | None, Option(help="Run only these kinds of input.")] = None,
    as_json: AsJson = False,
) -> None:
    """Every feature through every interface, on few inputs and many, each beside its floor."""
    from benchmarks.sweep.features import sweep as by_feature

    _print(_in_scratch(partial(by_feature, only=only), data), as_json)


@app.command()
def workloads(
    data: Data,
    only: Annotated[list[Kind] | None, Option(help="Run only these. Default: all.")] = None,
    as_json: AsJson = False,
) -> None:
    """The video, factors and thoughts workloads, each beside its baselines."""
    from benchmarks.workloads.factors import factors
    from benchmarks.workloads.thoughts import thoughts
    from benchmarks.workloads.video import video

    runs: dict[Kind, Callable[[Path, Progress], Tables]] = {
        Kind.VIDEO: partial(video, data),
        Kind.FACTORS: factors,
        Kind.THOUGHTS: thoughts,
    }
    tables: Tables = {}
    with tempfile.TemporaryDirectory() as scratch, ProgressDisplay() as status:
        for name in only or Kind:
            tables |= runs[name](Path(scratch, name), status)
    _print(tables, as_json)


@app.command()
def volume(
    data: Data,
    discover: Annotated[bool, Option("--discover", help="Time `discover`, not `learn`.")] = False,
    as_json: AsJson = False,
) -> None:
    """Time and peak memory of `learn` and `predict`, at 2,000 images and at 20,000."""
    from benchmarks.scale.volume import discovery_volume
    from benchmarks.scale.volume import volume as by_volume

    _print(_in_scratch(discovery_volume if discover else by_volume, data), as_json)


@app.command()
def namespaces(data: Data, as_json: AsJson = False) -> None:
    """The rate of a server of 200 namespaces, and of one with an inbox, beside a plain one."""
    from benchmarks.speed.namespaces import namespaces as by_namespaces

    _print(_in_scratch(by_namespaces, data), as_json)


@app.command()
def gpu(
    weights: Annotated[Path, Option(exists=True, help="The default backbone's weights file.")],
    small: Annotated[bool, Option("--small", help="At the size for a CPU.")] = False,
    as_json: AsJson = False,
) -> None:
    """Tests, agreement with the CPU and speed, with neither Ray nor a network. It can fail."""
    from benchmarks.gpu import suite

    _print(tables := _in_scratch(partial(suite.gpu, small=small), weights), as_json)
    raise typer.Exit(not all(check["passed"] for check in tables["Checks"]))


def _in_scratch(measure: Callable[[Path, Path, Progress], Tables], data: Path) -> Tables:
    with tempfile.TemporaryDirectory() as scratch, ProgressDisplay() as status:
        return measure(data, Path(scratch), status)


def _timed(
    measure: Callable[[Bench], Tables], data: Path, store: Path | None, cifar: bool = False
) -> Tables:
    with tempfile.TemporaryDirectory() as scratch, ProgressDisplay() as status:
        return measure(Bench.prepare(data, store or Path(scratch, "store"), status, cifar))


def _print(tables: Tables, as_json: bool) -> None:
    print(json.dumps(tables) if as_json else markdown(tables))


app()
