"""Asks the user before `learn` makes an old task forget inputs, classes or samples."""

import re
from collections.abc import Callable, Mapping
from unicodedata import normalize

from orchestrator.schemas import ExtensionRecord
from orchestrator.store.records import Task
from workloads.base import Survey
from workloads.errors import ExpertGateError
from workloads.spelling import command, is_command_line, option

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
    if lost := [name for name in old.classes if name not in new.classes]:
        losses.append(f"lose the classes that the new data lacks: {listed(list(map(repr, lost)))}")
    if 2 * new.samples < (had := old.details.get("samples", 0)):
        losses.append(f"forget its {had} samples, and learn from only {new.samples}")
    if losses:
        ask(
            confirm,
            f"Replacing {old.name!r} would {'. It would also '.join(losses)}. To keep what it "
            f"knows, use {option('extend', True)} instead, or give the old data with the new.",
        )


def check_extension(task: Task, change: ExtensionRecord, confirm: Confirm) -> None:
    """Ask if a new class may be an old one under another name, or if a class would be emptied."""
    doubts, by_spelling = [], {_simplified(name): name for name in task.classes}
    for name in change["new_classes"]:
        if twin := by_spelling.get(_simplified(name)):
            doubts.append(f"The new class {name!a} is spelled almost as the class {twin!a} is.")
        elif (current := task.current_name(name)) != name:
            fate = "dropped" if current is None else f"renamed to {current!r}"
            doubts.append(f"The new class {name!r} is one that was {fate}.")
    if doubts:
        remedy = "Unless it is a class of its own, rename it in the data or leave it out."
        ask(confirm, " ".join([*doubts[:MAX_LISTED], remedy]))
    if emptied := change["emptied_classes"]:
        ask(
            confirm,
            f"The data gives other labels to every sample of {listed(list(map(repr, emptied)))}, "
            f"so the task would lose that class. To rename it, use {command('classes rename')}.",
        )


def check_recorrection(files: list[str], confirm: Confirm) -> None:
    """Ask before labels that were corrected change again, as stale data would have them do."""
    if files:
        ask(
            confirm,
            f"The labels of these samples were corrected before, and this data would change them "
            f"again: {listed(files)}. To keep the corrections, make them in this data too.",
        )


def check_forgetting(name: str, takes_from: Mapping[str, float], confirm: Confirm) -> None:
    """Ask if a new task would take a harmful share of an old one's inputs."""
    ranked = sorted(takes_from.items(), key=lambda item: -item[1])
    if harmed := {task: share for task, share in ranked if share >= HARMFUL_SHARE}:
        shares = [f"about {share:.0%} of the inputs of {task!r}" for task, share in harmed.items()]
        worst = next(iter(harmed))
        ask(
            confirm,
            f"{name!r} would take {listed(shares)}, and answer them itself. "
            f"If it is a new version of {worst!r}, give the data under that name, with "
            f"{option('extend', True)} or {option('replace', True)}. If the two must both stay, "
            f"give this one a {option('namespace')} of its own, or go on and have callers name "
            f"their task with {option('task')}.",
        )


def ask(confirm: Confirm, question: str) -> None:
    """Raise unless the user agrees."""
    if not confirm(question):
        remedy = "--yes" if is_command_line() else "`confirm=lambda loss: True`"
        raise ExpertGateError(
            f"{question} Nothing was changed. To go on anyway, add {remedy}.",
            "confirmation_required",
        )


def _simplified(name: str) -> str:
    """Reduce a name to its letters, digits and signs, in one case."""
    return re.sub(r"[\s_-]", "", normalize("NFKC", name).casefold().removesuffix(".0")) or name


def listed(items: list[str]) -> str:
    """Join the first few items, and count the rest."""
    more = f" and {len(items) - MAX_LISTED} more" if len(items) > MAX_LISTED else ""
    return ", ".join(items[:MAX_LISTED]) + more
