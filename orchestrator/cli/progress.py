"""Progress on standard error: a live bar on a terminal, and escape lines in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from orchestrator.cli.terminal import escape
from orchestrator.progress import Step

LOG_SECONDS = 15


class ProgressDisplay:
    """A progress callback that draws on standard error. Use it as a context manager."""

    def __init__(self, shown: bool = True) -> None:
        self._console = Console(stderr=True, quiet=not shown)
        self._bar = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[count]}"),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            disable=not (shown and self._console.is_terminal),
        )
        self._activity = ""
        self._logged = 0.0

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Take the bar off the screen."""
        if not self._bar.disable:
            self._bar.stop()

    def __call__(self, step: Step) -> None:
        """Show a step."""
        count = f"{step.done}/{step.total}" if step.total else str(step.done or "")
        fresh, self._activity = step.activity != self._activity, step.activity
        activity = escape(step.activity)
        if not self._bar.disable:
            if fresh:
                self._clear()
                self._bar.add_task(activity, total=step.total, count=count)
            for task in self._bar.task_ids:
                self._bar.update(task, completed=step.done, count=count)
        elif fresh or time.monotonic() > self._logged + LOG_SECONDS:
            self._logged = time.monotonic()
            self._console.out(f"{activity} {count if step.done else ''}".strip(), highlight=False)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Take the bar off the screen, so that a result can be printed."""
        self.close()
        yield
        self._bar.start()

    def _clear(self) -> None:
        for task in self._bar.task_ids:
            self._bar.remove_task(task)
