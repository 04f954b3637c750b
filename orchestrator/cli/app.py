"""The table of commands, and how their errors are shown."""

import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer
from typer import Option

from orchestrator.cli import answering, display, learning, upkeep
from workloads.errors import ExpertGateError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def run() -> None:
    try:
        app(prog_name="expertgate")
    except ExpertGateError as error:
        display.fail(str(error))
        sys.exit(1)
    except OSError as error:
        display.fail(f"{error}. Check the path, its permissions and the free space.")
        sys.exit(1)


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


PANELS: dict[str, list[Callable[..., None]]] = {
    "Learn": [learning.demo, learning.init, learning.learn, learning.submit],
    "Answer": [answering.predict, answering.evaluate, answering.report, answering.serve],
    "Keep": [upkeep.tasks, upkeep.history, upkeep.remove, upkeep.rollback, upkeep.check, upkeep.gc],
}
for panel, commands in PANELS.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)
