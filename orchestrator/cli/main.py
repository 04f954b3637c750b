"""The entry point. It imports nothing slow until it can answer Ctrl-C."""

import signal
import sys
from types import FrameType

INTERRUPTED = 130


def main() -> None:
    """Install the signal handlers, then run the command."""
    interrupted = False

    def interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # background jobs ignore it
        signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, _as_ctrl_c)
    try:
        from orchestrator.cli.app import run

        run()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except Exception:
        if interrupted:  # a library that is being imported may turn it into an error of its own
            sys.exit(INTERRUPTED)
        raise


def _as_ctrl_c(number: int, frame: FrameType | None) -> None:
    """Treat SIGTERM as Ctrl-C, whose current handler knows how to clean up."""
    handler = signal.getsignal(signal.SIGINT)
    (handler if callable(handler) else signal.default_int_handler)(number, frame)
