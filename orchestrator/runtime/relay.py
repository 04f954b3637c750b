"""Carries log records and progress from Ray's workers to the driver."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import QueueHandler

import ray
from ray.util.queue import Queue

from orchestrator.progress import LOGGERS, Progress, Step, silent
from orchestrator.runtime.nodes import current_node, node_affinity

PROGRESS_SECONDS = 0.2


class Relay:
    """A queue that the driver makes and passes to a worker. Ray's own log forwarding is off."""

    def __init__(self) -> None:
        self._levels = {name: logging.getLogger(name).getEffectiveLevel() for name in LOGGERS}
        self._due = 0.0
        self._queue = Queue(
            actor_options={"num_cpus": 0, "scheduling_strategy": node_affinity(current_node())}
        )

    def forward_logs(self) -> None:
        """In a worker: send our log records to the driver, at the driver's log level."""
        for name, level in self._levels.items():
            logging.getLogger(name).setLevel(level)
            logging.getLogger(name).addHandler(QueueHandler(self._queue))

    def progress(self, step: Step) -> None:
        """In a worker: send progress to the driver. Counts are thinned out, as each is a call."""
        if step.done in (0, step.total) or time.monotonic() >= self._due:
            self._queue.put(step)
            self._due = time.monotonic() + PROGRESS_SECONDS

    @contextmanager
    def receiving(self, progress: Progress = silent) -> Iterator[None]:
        """In the driver: hand what arrives to our loggers and to `progress`, for a block."""

        def receive() -> None:
            with suppress(ray.exceptions.RayError):
                for item in iter(self._queue.get, None):
                    if isinstance(item, logging.LogRecord):
                        logging.getLogger(item.name).handle(item)
                    else:
                        progress(item)

        thread = threading.Thread(target=receive, daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._queue.put(None)
            thread.join()
