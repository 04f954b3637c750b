"""The table of commands, and how their errors are shown."""

import logging
import sys
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand

from orchestrator.cli import inference, keys, learning, maintenance, terminal
from orchestrator.progress import LOGGERS
from workloads.errors import ExpertGateError
from workloads.spelling import command_line_spelling

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_LOG_HANDLER = terminal.LogHandler()


def run() -> None:
    """Run the command that the arguments name, and exit with its status."""
    try:
        with command_line_spelling():
            app(prog_name="expertgate")
    except ExpertGateError as error:
        terminal.fail(str(error), error.code)
        sys.exit(1)
    except OSError as error:
        terminal.fail(
            f"{error}. Check the path, its permissions and the free space.", "storage_error"
        )
        sys.exit(1)


class _Command(TyperCommand):
    """Lets `--verbose` follow a command's name as well as precede it."""

    def get_params(self, ctx: Any) -> list[Any]:
        verbose = [param for param in ctx.find_root().command.params if param.name == "verbose"]
        return [*verbose, *super().get_params(ctx)]


def _show_log(context: typer.Context, wanted: bool) -> None:
    """Send our own loggers to standard error, until the command ends."""
    for logger in map(logging.getLogger, LOGGERS if wanted else ()):
        context.call_on_close(partial(logger.removeHandler, _LOG_HANDLER))
        context.call_on_close(partial(logger.setLevel, logger.level))
        logger.addHandler(_LOG_HANDLER)
        logger.setLevel(logging.DEBUG)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(version("expert-gate"))
        raise typer.Exit


@app.callback()
def expertgate(
    _: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
    verbose: Annotated[
        bool,
        Option(
            "--verbose",
            "-v",
            callback=_show_log,
            expose_value=False,
            help="Log each stage to standard error.",
        ),
    ] = False,
) -> None:
    """Learn tasks one after another without their old data, and answer for all of them."""


PANELS: dict[str, list[Callable[..., None]]] = {
    "Learn": [learning.demo, learning.init, learning.learn, learning.submit],
    "Predict": [
        inference.predict,
        inference.discover,
        inference.evaluate,
        inference.report,
        inference.serve,
        inference.export,
    ],
    "Maintain": [
        maintenance.tasks,
        maintenance.namespaces,
        maintenance.history,
        maintenance.remove,
        maintenance.rollback,
        maintenance.pin,
        maintenance.unpin,
        maintenance.check,
        maintenance.gc,
    ],
}
for panel, commands in PANELS.items():
    for command in commands:
        app.command(cls=_Command, rich_help_panel=panel)(command)

classes = typer.Typer(no_args_is_help=True, help="Rename, merge or drop a task's classes.")
for command in (maintenance.rename, maintenance.drop):
    classes.command(cls=_Command)(command)
app.add_typer(classes, name="classes", rich_help_panel="Maintain")

api_keys = typer.Typer(no_args_is_help=True, help="Add, list or revoke the namespaces' API keys.")
for name, command in {"add": keys.add, "list": keys.list_keys, "revoke": keys.revoke}.items():
    api_keys.command(name, cls=_Command)(command)
app.add_typer(api_keys, name="keys", rich_help_panel="Maintain")
