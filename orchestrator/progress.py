"""How running work reports on itself: progress for people, and measurements for metrics."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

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
    """Show nothing."""


class _Bar:
    """Shows the current activity as a line of tqdm, which notebooks and terminals both redraw."""

    def __init__(self) -> None:
        self._bar: Any = None

    def __call__(self, step: Step) -> None:
        from tqdm import tqdm

        if self._bar is None or self._bar.desc != step.activity:
            self.clear()
            self._bar = tqdm(desc=step.activity, total=step.total, leave=False, bar_format="{desc}")
        if step.total or step.done:
            self._bar.bar_format = None
        self._bar.update(step.done - self._bar.n)

    def clear(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None


def default_progress() -> Progress:
    """Return bars where a person is watching: in a notebook, or at a terminal."""
    is_watched = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
    return _Bar() if is_watched else silent


def clear_bar(progress: Progress) -> None:
    """Take the default bar off the screen. A caller's own callback is left alone."""
    if isinstance(progress, _Bar):
        progress.clear()


@contextmanager
def showing(progress: Progress) -> Iterator[None]:
    """Clear the default bar at the end of a block."""
    try:
        yield
    finally:
        clear_bar(progress)


def shown[T](results: Iterator[T], progress: Progress) -> Iterator[T]:
    """Yield the results of long work, with the default bar off the screen for each."""
    while True:
        with showing(progress):
            result = next(results, None)
        if result is None:
            return
        yield result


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
