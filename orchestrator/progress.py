"""How running work reports on itself: progress for people, and measurements for metrics."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from workloads.base import Advance

log = logging.getLogger(__name__)

LOGGERS = ("orchestrator", "workloads")
"""The roots of all our loggers."""


class Step(NamedTuple):
    """How far an activity has got."""

    activity: str
    done: int = 0
    total: int | None = None


Progress = Callable[[Step], None]
"""A callback that shows progress."""


def silent(step: Step) -> None:
    """Show nothing. This is the default progress callback."""


def begin(progress: Progress, activity: str, total: int | None = None) -> Advance:
    """Announce an activity, and return a function that advances its count."""
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        done += amount
        progress(Step(activity, done, total))

    advance(0)
    return advance


class Recorder:
    """Takes measurements of prediction. This one only logs; the server's keeps them as metrics."""

    def record(self, metric: str, amount: float = 1, **labels: str) -> None:
        """Count or observe one value of a metric."""

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        """Time a block as one stage of prediction."""
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
        log.debug("The %s stage took %.1f ms", stage, 1000 * seconds)
        self.record("stage_seconds", seconds, stage=stage)
