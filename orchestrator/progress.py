"""How long work tells its caller where it has got to."""

from collections.abc import Callable
from typing import NamedTuple

from workloads.base import Advance


class Step(NamedTuple):
    activity: str
    done: int = 0
    total: int | None = None


Progress = Callable[[Step], None]


def silent(step: Step) -> None:
    """The progress callback of callers who want none."""


def begin(progress: Progress, activity: str, total: int | None = None) -> Advance:
    """Announce an activity. The result counts it forward."""
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        done += amount
        progress(Step(activity, done, total))

    advance(0)
    return advance
