"""The commands that make a store and teach it."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from orchestrator.cli import display
from orchestrator.cli.options import (
    DEFAULT_STORE,
    Address,
    AsClass,
    AsJson,
    Columns,
    Data,
    Exclude,
    GateActors,
    Gpu,
    Images,
    Own,
    StorePath,
    WorkloadName,
    Yes,
    own_options,
    reading,
)
from orchestrator.cli.status import Status
from orchestrator.cli.submit import checked
from orchestrator.ensemble import Ensemble
from workloads.base import Json
from workloads.registry import DEFAULT_WORKLOAD


def demo(
    workload: WorkloadName = DEFAULT_WORKLOAD,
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
        for stage, result in run_demo(workload, store, address, status):
            with status.paused():
                if as_json:
                    display.json({stage: result})
                else:
                    display.DEMO_STAGES[stage](result)


def init(
    workload: WorkloadName = DEFAULT_WORKLOAD,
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
    own: Own = None,
    store: StorePath = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """Create a store. Optional: `learn` creates one with the defaults."""
    options = {"backbone": backbone, "image_size": image_size, "weights": weights, "preset": preset}
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    given |= own_options(own)
    with Status() as status:
        ensemble = Ensemble.create(store, workload=workload, progress=status, **given)
    (display.json if as_json else display.created)(ensemble.describe())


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
    yes: Yes = False,
    columns: Columns = None,
    exclude: Exclude = None,
    as_class: AsClass = None,
    images: Images = None,
    own: Own = None,
    skip_unreadable: Annotated[
        bool, Option("--skip-unreadable", help="Learn without the files that cannot be read.")
    ] = False,
    store: StorePath = DEFAULT_STORE,
    address: Address = None,
    gate_actors: GateActors = None,
    as_json: AsJson = False,
) -> None:
    """Learn each DATA as a task, in order."""
    with Status() as status:
        ensemble = Ensemble(store, address=address, gate_actors=gate_actors, progress=status)
        options: Json = {"depth": depth, "parent": parent, "transfer": transfer, "tune": tune}
        options |= {"workers": workers, "gpu": gpu, "options": own_options(own)}
        options |= {"skip_unreadable": skip_unreadable} | reading(
            columns, exclude, images, as_class
        )

        def confirm(loss: str) -> bool:
            with status.paused():
                return yes or display.confirm(loss)

        told: set[tuple[str, str]] = set()

        def warn(task: str, note: str) -> None:
            if (task, note) not in told:
                told.add((task, note))
                with status.paused():
                    display.note(task, note)

        options |= {"replace": replace, "confirm": confirm, "warn": warn}
        for task in ensemble.iter_learn(*data, **options):
            with status.paused():
                (display.json if as_json else display.learned)(task)
            if not task.get("unchanged"):
                for note in task["notes"]:
                    warn(task["name"], note)
                with status.paused():
                    display.warnings(task)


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
