"""This process's connection to Ray."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

import ray

from orchestrator.progress import Progress, begin, silent
from orchestrator.runtime.addresses import is_loopback, reachable_host, unreachable
from orchestrator.runtime.private import private_ray
from workloads.errors import first_line

LOGGERS = ("ray", "ray.serve", "ray.data", "ray.train", "ray.tune")
WORKER_ENVIRONMENT = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5"}  # Train's default is 2


@contextmanager
def connected(address: str | None, progress: Progress = silent) -> Iterator[None]:
    """Join the cluster at this address; with none, or "local", start a private one.

    A connection that the program has already made is used as it is, and left open.
    """
    if ray.is_initialized():
        yield
        return
    begin(progress, "starting Ray" if address in (None, "local") else "joining Ray")
    with ExitStack() as stack:
        if address is None or address == "local":
            address = stack.enter_context(private_ray()).address
        if address != "auto" and is_loopback(reachable_host(address)):
            _stay_on_loopback(stack)
        stack.enter_context(hushed())
        on_terminate = signal.getsignal(signal.SIGTERM)
        stack.callback(ray.shutdown)
        try:
            ray.init(
                address,
                log_to_driver=False,
                logging_level=logging.CRITICAL,
                runtime_env={"env_vars": WORKER_ENVIRONMENT},
            )
        except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
            raise unreachable(address, first_line(error)) from None
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)  # Ray's handler dumps the stack and aborts
        yield


def _stay_on_loopback(stack: ExitStack) -> None:
    """Ray rewrites a loopback address to the outward one, where a private cluster does not listen.

    Its environment variable for this is read on import, which may have happened already.
    """
    stack.enter_context(mock.patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False))


@contextmanager
def hushed() -> Iterator[None]:
    """Filters, since Ray's libraries set their own loggers' levels as they go."""

    def nothing(record: logging.LogRecord) -> bool:  # a new one each time, so that blocks can nest
        return False

    with ExitStack() as stack:
        # Notices from the raylet are printed to standard output whatever `log_to_driver` says.
        stack.enter_context(mock.patch.object(ray._private.worker, "_worker_logs_enabled", False))
        for logger in map(logging.getLogger, LOGGERS):
            for muted in (logger, *logger.handlers):
                muted.addFilter(nothing)
                stack.callback(muted.removeFilter, nothing)
        yield
