"""Errors that come back from another Ray process."""

from typing import NoReturn

from workloads.errors import ExpertGateError, first_line


def raise_remote(error: Exception, what: str, remedy: str) -> NoReturn:
    """Pass on a message of our own as it is, and word any other fault as one."""
    cause = getattr(error, "cause", error)
    if isinstance(cause, ExpertGateError):
        raise cause from None
    raise ExpertGateError(f"{what} ({first_line(cause)}). {remedy}") from error
