"""Asks the user before `learn` makes an old task forget inputs, classes or samples."""

from collections.abc import Callable, Mapping

from orchestrator.store.records import Task
from workloads.base import Survey
from workloads.errors import ExpertGateError
from workloads.spelling import is_command_line, option

MAX_LISTED = 20
HARMFUL_SHARE = 0.15
"""`learn` asks if a new task would take this share of an old one's inputs."""

Confirm = Callable[[str], bool]
"""A callback that is told what would be lost and how to avoid it, and returns whether to go on."""


def decline(question: str) -> bool:
    """Answer no to every question. This is the default `confirm`."""
    return False


def check_replacement(old: Task, new: Survey, confirm: Confirm) -> None:
    """Ask if the new data lacks some of the task's classes, or most of its samples."""
    losses = []
    if lost := [name for name in old.details.get("classes", ()) if name not in new.classes]:
        losses.append(f"lose the classes that the new data lacks: {_listed(list(map(repr, lost)))}")
    if 2 * new.samples < (had := old.details.get("samples", 0)):
        losses.append(f"forget its {had} samples, and learn from only {new.samples}")
    if losses:
        _ask(
            confirm,
            f"Replacing {old.name!r} would {'. It would also '.join(losses)}. To keep what it "
            "knows, give the old data with the new. New classes alone can be a task of their own.",
        )


def check_forgetting(name: str, takes_from: Mapping[str, float], confirm: Confirm) -> None:
    """Ask if a new task would take a harmful share of an old one's inputs."""
    ranked = sorted(takes_from.items(), key=lambda item: -item[1])
    if harmed := {task: share for task, share in ranked if share >= HARMFUL_SHARE}:
        shares = [f"about {share:.0%} of the inputs of {task!r}" for task, share in harmed.items()]
        worst = next(iter(harmed))
        _ask(
            confirm,
            f"{name!r} would take {_listed(shares)}, and answer them itself. "
            f"If it is a new version of {worst!r}, learn it under that name with "
            f"{option('replace', True)}, from all of the task's data. If the two must both stay, "
            "keep them in separate stores, or go on and have callers name their task with "
            f"{option('task')}.",
        )


def _ask(confirm: Confirm, question: str) -> None:
    if not confirm(question):
        remedy = "--yes" if is_command_line() else "`confirm=lambda loss: True`"
        raise ExpertGateError(
            f"{question} The task was not learned. To go on anyway, add {remedy}.",
            "confirmation_required",
        )


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - MAX_LISTED} more" if len(items) > MAX_LISTED else ""
    return ", ".join(items[:MAX_LISTED]) + more
