"""The error that users see as a message, in place of a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

ErrorCode = Literal[
    "invalid_input",
    "invalid_option",
    "store_not_found",
    "task_not_found",
    "version_not_found",
    "already_exists",
    "confirmation_required",
    "conflict",
    "damaged_file",
    "storage_error",
    "download_failed",
    "insufficient_resources",
    "cluster_error",
    "training_failed",
]
"""Stable names for programs to test. docs/python.md says what each means."""


class ExpertGateError(Exception):
    """A fault that the user can put right. The message gives the cause, then the remedy."""

    def __init__(self, message: str, code: ErrorCode = "invalid_input") -> None:
        super().__init__(message)
        self.code = code


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Prefix the message of any ExpertGateError in the block with its subject, such as a file."""
    try:
        yield
    except ExpertGateError as error:
        raise ExpertGateError(f"{subject}: {error}", error.code) from None


def first_line(error: BaseException) -> str:
    """Shorten a library's error, so that it can be quoted inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".:")[:200] if lines else type(error).__name__
