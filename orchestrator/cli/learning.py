"""The commands that learn: `demo`, `init`, `learn` and `submit`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from orchestrator.cli import display, terminal
from orchestrator.cli.options import (
    DEFAULT_STORE,
    Address,
    AsClass,
    AsJson,
    Columns,
    Exclude,
    GateActors,
    Gpu,
    Images,
    Namespace,
    StorePath,
    WorkloadName,
    WorkloadOptions,
    Yes,
    read_options,
    workload_options,
)
from orchestrator.cli.progress import ProgressDisplay
from orchestrator.cli.submit import check_submission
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
    """Learn three small tasks, evaluate and serve them, and add a class from unknown inputs."""
    from orchestrator.cli.demo import run_demo

    with ProgressDisplay() as progress:
        for stage, result in run_demo(workload, store, address, progress):
            with progress.paused():
                if as_json:
                    terminal.json({stage: result})
                else:
                    display.DEMO_STAGES[stage](result)


def init(
    workload: WorkloadName = DEFAULT_WORKLOAD,
    backbone: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="A timm name or torchvision:NAME. For text, a Hugging Face name or a folder.",
        ),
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
    settings: WorkloadOptions = None,
    store: StorePath = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """Create a store. Optional: `learn` creates one with the defaults."""
    options = {"backbone": backbone, "image_size": image_size, "weights": weights, "preset": preset}
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    given |= workload_options(settings)
    with ProgressDisplay() as progress:
        ensemble = Ensemble.create(store, workload=workload, progress=progress, **given)
    (terminal.json if as_json else display.store_created)(ensemble.describe())


def learn(
    data: Annotated[
        list[str] | None,
        Argument(help="For each task, a path whose last part names it, or NAME=PATH."),
    ] = None,
    inbox: Annotated[
        str | None,
        Option(metavar="PLACE", help="In place of DATA: learn what is labelled in this inbox."),
    ] = None,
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
        int, Option(min=1, metavar="N", help="How many workers extract features and train.")
    ] = 1,
    gpu: Gpu = None,
    replace: Annotated[
        bool, Option("--replace", help="Let a task take the place of one with its name.")
    ] = False,
    extend: Annotated[
        bool, Option("--extend", help="Add classes or samples to a task, and correct its labels.")
    ] = False,
    yes: Yes = False,
    columns: Columns = None,
    exclude: Exclude = None,
    as_class: AsClass = None,
    images: Images = None,
    settings: WorkloadOptions = None,
    skip_unreadable: Annotated[
        bool, Option("--skip-unreadable", help="Learn without the files that cannot be read.")
    ] = False,
    store: StorePath = DEFAULT_STORE,
    namespace: Namespace = None,
    address: Address = None,
    gate_actors: GateActors = None,
    as_json: AsJson = False,
) -> None:
    """Learn each DATA as a task, in order."""
    if not data and inbox is None:
        raise typer.BadParameter("Give a path for each task, or --inbox.", param_hint="DATA")
    with ProgressDisplay() as progress:
        ensemble = Ensemble(
            store, namespace=namespace, address=address, gate_actors=gate_actors, progress=progress
        )
        options: Json = {"depth": depth, "parent": parent, "transfer": transfer, "tune": tune}
        options |= {"workers": workers, "gpu": gpu, "options": workload_options(settings)}
        options |= {"skip_unreadable": skip_unreadable} | read_options(
            columns, exclude, images, as_class
        )

        def confirm(loss: str) -> bool:
            with progress.paused():
                return yes or terminal.confirm(loss)

        printed: set[tuple[str, str]] = set()

        def warn(task: str, note: str) -> None:
            if (task, note) not in printed:
                printed.add((task, note))
                with progress.paused():
                    display.data_warning(task, note)

        options |= {"replace": replace, "extend": extend, "confirm": confirm, "warn": warn}
        task = None
        for task in ensemble.iter_learn(*data or (), inbox=inbox, **options):
            with progress.paused():
                (terminal.json if as_json else display.task_learned)(task)
            if not task.get("unchanged"):
                for note in task["notes"]:
                    warn(task["name"], note)
                with progress.paused():
                    display.task_warnings(task)
    if task is None:
        terminal.print_error(
            f"Nothing is labelled in {inbox} for the namespace {ensemble.namespace}. "
            "For another, add --namespace NAME."
        )
    display.pin_reminder(ensemble.pinned, ensemble.namespace)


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
    environment = check_submission(context.parent, command)
    from orchestrator.runtime.jobs import Job

    job = Job(address, command, environment)
    if detach:
        (terminal.json if as_json else display.job_submitted)({"job": job.id})
        return
    try:
        raise typer.Exit(job.follow(lambda text: print(text, end="", flush=True)))
    except KeyboardInterrupt:
        terminal.fail(f"The job runs on. To end it: ray job stop --address {address} {job.id}")
        raise
