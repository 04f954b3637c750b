"""The commands that list, undo, verify and reclaim."""

from typing import Annotated

import typer
from typer import Argument, Option

from orchestrator.cli import display
from orchestrator.cli.options import (
    DEFAULT_STORE,
    AsJson,
    At,
    StorePath,
    Yes,
)
from orchestrator.cli.progress import ProgressDisplay
from orchestrator.ensemble import Ensemble
from workloads.base import Json
from workloads.errors import ExpertGateError


def tasks(store: StorePath = DEFAULT_STORE, at: At = None, as_json: AsJson = False) -> None:
    """List the tasks, with each one's parent and method."""
    (display.json if as_json else display.tasks)(Ensemble.open(store, at=at).tasks())


def history(store: StorePath = DEFAULT_STORE, as_json: AsJson = False) -> None:
    """List the store's versions, and what made each."""
    (display.json if as_json else display.history)(Ensemble.open(store).history())


def remove(
    task: Annotated[str, Argument(help="The task's name.")],
    store: StorePath = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """Take a task out of the ensemble. Its children stay whole, and `rollback` brings it back."""
    (display.json if as_json else display.new_version)(Ensemble.open(store).remove(task))


def rollback(
    number: Annotated[int, Argument(min=0, metavar="N", help="A version that `history` lists.")],
    store: StorePath = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """Make a new version of the store that equals version N."""
    (display.json if as_json else display.new_version)(Ensemble.open(store).rollback(number))


def check(store: StorePath = DEFAULT_STORE, as_json: AsJson = False) -> None:
    """Read every file that the store needs, and compare it with its checksum."""
    with ProgressDisplay() as progress:
        found = Ensemble(store, progress=progress).check()
    (display.json if as_json else display.check_results)(found)
    raise typer.Exit(int(bool(found["faults"])))


def gc(
    keep: Annotated[int, Option(min=1, metavar="N", help="Leave the last N versions whole.")] = 1,
    yes: Yes = False,
    store: StorePath = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """Delete the files of removed and replaced tasks, for good. It asks first."""
    with ProgressDisplay() as progress:

        def confirm(plan: Json) -> bool:
            with progress.paused():
                display.gc_plan(plan)
                return yes or display.confirm("This cannot be undone.")

        outcome = Ensemble.open(store, progress=progress).gc(keep=keep, confirm=confirm)
    (display.json if as_json else display.gc_results)(outcome)
    if outcome["files"] and not outcome["deleted"]:
        raise ExpertGateError(
            "Nothing was deleted. To go on without being asked, add --yes.", "confirmation_required"
        )
