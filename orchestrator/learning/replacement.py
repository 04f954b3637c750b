"""What is lost when a task is learned again from other data."""

from collections.abc import Callable

from orchestrator.store.records import Task
from workloads.base import Survey
from workloads.errors import ExpertGateError

NAMED_CLASSES = 20

Confirm = Callable[[str], bool]
"""Told in a sentence what would be lost, it says whether to go on."""


def check_replacement(old: Task, new: Survey, confirm: Confirm) -> None:
    if not (lost := [name for name in old.details.get("classes", ()) if name not in new.classes]):
        return
    names = ", ".join(map(repr, lost[:NAMED_CLASSES]))
    more = f" and {len(lost) - NAMED_CLASSES} more" if len(lost) > NAMED_CLASSES else ""
    loss = f"Replacing {old.name!r} would lose the classes that the new data lacks: {names}{more}."
    if not confirm(loss):
        raise ExpertGateError(
            f"{loss} To keep them, learn the data under another name with NAME=PATH. "
            "To go on without them, add --yes."
        )
