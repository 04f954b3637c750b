"""Connects this process to Ray."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import ray

from orchestrator.progress import Progress, begin, silent
from orchestrator.runtime import internals
from orchestrator.runtime.addresses import is_loopback, reachable_host, unreachable
from orchestrator.runtime.launcher import PrivateRay, starting_private_ray
from workloads.errors import first_line

log = logging.getLogger(__name__)

LOGGERS = ("ray", "ray.serve", "ray.data", "ray.train", "ray.tune")
WORKER_ENVIRONMENT = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5"}  # Train's default is 2

_private = threading.Event()


def is_private() -> bool:
    """Whether this process is connected to a Ray of its own."""
    return _private.is_set()


@contextmanager
def connected(
    address: str | None,
    progress: Progress = silent,
    starting: Callable[[], PrivateRay] | None = None,
) -> Iterator[None]:
    """Join the cluster at this address; with none, or "local", start a private one.

    `starting` waits for a private one that has been started already.
    A connection that the program has already made is used as it is, and left open.
    """
    if ray.is_initialized():
        yield
        return
    begin(progress, "starting Ray" if address in (None, "local") else "joining Ray")
    with ExitStack() as stack:
        if address is None or address == "local":
            address = (starting or stack.enter_context(starting_private_ray()))().address
            _private.set()
            stack.callback(_private.clear)
        if address != "auto" and is_loopback(reachable_host(address)):
            stack.enter_context(internals.on_loopback())
        stack.enter_context(silenced_logs())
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
        log.info("Connected to Ray at %s, with %s", address, ray.cluster_resources())
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)  # Ray's handler dumps the stack and aborts
        yield


@contextmanager
def silenced_logs() -> Iterator[None]:
    """Silence Ray's own logging for a block. It uses filters, as Ray resets its loggers' levels."""

    def drop(record: logging.LogRecord) -> bool:  # a new one each time, so that blocks can nest
        return False

    with ExitStack() as stack:
        stack.enter_context(internals.without_raylet_notices())
        for logger in map(logging.getLogger, LOGGERS):
            for target in (logger, *logger.handlers):
                target.addFilter(drop)
                stack.callback(target.removeFilter, drop)
        yield
