"""Lets servers take turns on one machine."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import psutil

SETTLE_SECONDS = 0.5

Turn = Callable[[], AbstractContextManager[str]]


@contextmanager
def parked(start: AbstractContextManager[str]) -> Iterator[Turn]:
    """Starts a server, whose processes then run only during its turns: even idle, they cost."""
    others = set(psutil.Process().children(recursive=True))
    with start as url:
        own = set(psutil.Process().children(recursive=True)) - others

        def tell(number: signal.Signals) -> None:
            for process in own:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)

        @contextmanager
        def turn() -> Iterator[str]:
            tell(signal.SIGCONT)
            time.sleep(SETTLE_SECONDS)
            yield url
            tell(signal.SIGSTOP)

        try:
            tell(signal.SIGSTOP)
            yield turn
        finally:
            tell(signal.SIGCONT)
