"""The one kind of failure that is shown to users as a message rather than a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class ExpertGateError(Exception):
    """Something the user can put right. The message gives the cause, then the remedy."""


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Say what a message is about."""
    try:
        yield
    except ExpertGateError as error:
        raise ExpertGateError(f"{subject}: {error}") from None


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".:")[:200] if lines else type(error).__name__
