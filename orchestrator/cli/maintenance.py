"""The commands that list, edit, pin, undo, verify and reclaim."""

from collections.abc import Callable
from typing import Annotated

import typer
from typer import Argument, Option

from orchestrator.cli import display, terminal
from orchestrator.cli.options import (
    DEFAULT_STORE,
    AsJson,
    At,
    Namespace,
    OnlyNamespace,
    StorePath,
    Yes,
)
from orchestrator.cli.progress import ProgressDisplay
from orchestrator.ensemble import Ensemble
from orchestrator.learning.confirmation import Confirm
from orchestrator.schemas import HistoryRecord
from workloads.base import Json
from workloads.errors import ExpertGateError

TaskName = Annotated[str, Argument(help="The task's name.")]
Version = Annotated[int, Argument(min=0, metavar="N", help="A version that `history` lists.")]


def tasks(
    store: StorePath = DEFAULT_STORE,
    namespace: Namespace = None,
    at: At = None,
    search: Annotated[str, Option(metavar="TEXT", help="Look in task and class names.")] = "",
    offset: Annotated[int, Option(min=0, metavar="N", help="Skip this many.")] = 0,
    limit: Annotated[int | None, Option(min=1, metavar="N", help="List at most this many.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the tasks, with each one's parent and method."""
    ensemble = Ensemble.open(store, namespace=namespace, at=at)
    found = ensemble.tasks(search=search, offset=offset, limit=limit)
    if found or as_json or not (search or offset):
        _show(ensemble, as_json, display.tasks, found)
    else:
        terminal.print_line("No task matches.")


def namespaces(store: StorePath = DEFAULT_STORE, as_json: AsJson = False) -> None:
    """List the namespaces, with their numbers of tasks and keys."""
    (terminal.json if as_json else display.namespaces)(Ensemble.open(store).namespaces())


def history(
    store: StorePath = DEFAULT_STORE, namespace: Namespace = None, as_json: AsJson = False
) -> None:
    """List the versions, and what made each."""
    ensemble = Ensemble.open(store, namespace=namespace)
    _show(ensemble, as_json, display.history, ensemble.history())


def remove(
    task: TaskName,
    store: StorePath = DEFAULT_STORE,
    namespace: Namespace = None,
    as_json: AsJson = False,
) -> None:
    """Take a task out of the ensemble. Its children stay whole, and `rollback` brings it back."""
    _change(store, namespace, as_json, lambda ensemble: ensemble.remove(task))


def rollback(
    number: Version,
    store: StorePath = DEFAULT_STORE,
    namespace: Namespace = None,
    as_json: AsJson = False,
) -> None:
    """Make a new version that equals version N. No other namespace changes."""
    _change(store, namespace, as_json, lambda ensemble: ensemble.rollback(number))


def pin(
    number: Version,
    store: StorePath = DEFAULT_STORE,
    namespace: Namespace = None,
    as_json: AsJson = False,
) -> None:
    """Hold every server on the store at version N, with no restart."""
    _change(store, namespace, as_json, lambda ensemble: ensemble.pin(number))


def unpin(
    store: StorePath = DEFAULT_STORE, namespace: Namespace = None, as_json: AsJson = False
) -> None:
    """Let servers follow the latest version again."""
    _change(store, namespace, as_json, Ensemble.unpin)


def rename(
    task: TaskName,
    old: Annotated[str, Argument(help="The class's name.")],
    new: Annotated[str, Argument(help="Its new name, or the class to merge it into.")],
    yes: Yes = False,
    store: StorePath = DEFAULT_STORE,
    namespace: Namespace = None,
    as_json: AsJson = False,
) -> None:
    """Rename a class, or merge it into another."""
    confirm = _confirm(yes)
    _change(
        store, namespace, as_json, lambda own: own.classes.rename(task, old, new, confirm=confirm)
    )


def drop(
    task: TaskName,
    name: Annotated[str, Argument(metavar="CLASS", help="The class's name.")],
    yes: Yes = False,
    store: StorePath = DEFAULT_STORE,
    namespace: Namespace = None,
    as_json: AsJson = False,
) -> None:
    """Forget a class."""
    _change(
        store, namespace, as_json, lambda own: own.classes.drop(task, name, confirm=_confirm(yes))
    )


def check(store: StorePath = DEFAULT_STORE, as_json: AsJson = False) -> None:
    """Read every file that the store needs, and compare it with its checksum."""
    with ProgressDisplay() as progress:
        found = Ensemble(store, progress=progress).check()
    (terminal.json if as_json else display.check_results)(found)
    raise typer.Exit(int(bool(found["faults"])))


def gc(
    keep: Annotated[int, Option(min=1, metavar="N", help="Leave the last N versions whole.")] = 1,
    yes: Yes = False,
    store: StorePath = DEFAULT_STORE,
    namespace: OnlyNamespace = None,
    as_json: AsJson = False,
) -> None:
    """Delete the files that only old versions need, for good. It asks first."""
    with ProgressDisplay() as progress:

        def confirm(plan: Json) -> bool:
            with progress.paused():
                display.gc_plan(plan)
                return yes or terminal.confirm("This cannot be undone.")

        ensemble = Ensemble.open(store, namespace=namespace, progress=progress)
        outcome = ensemble.gc(keep=keep, confirm=confirm)
    (terminal.json if as_json else display.gc_results)(outcome)
    if outcome["files"] and not outcome["deleted"]:
        raise ExpertGateError(
            "Nothing was deleted. To go on without being asked, add --yes.", "confirmation_required"
        )


def _confirm(yes: bool) -> Confirm:
    return lambda loss: yes or terminal.confirm(loss)


def _show[T](ensemble: Ensemble, as_json: bool, show: Callable[[T, str], None], result: T) -> None:
    if as_json:
        terminal.json(result)
    else:
        show(result, ensemble.namespace)


def _change(
    store: str, namespace: str | None, as_json: bool, make: Callable[[Ensemble], HistoryRecord]
) -> None:
    entry = make(ensemble := Ensemble.open(store, namespace=namespace))
    _show(ensemble, as_json, display.new_version, entry)
    if entry["action"] != "pin":
        display.pin_reminder(ensemble.pinned, ensemble.namespace)
