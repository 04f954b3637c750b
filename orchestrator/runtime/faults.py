"""Errors that come back from another Ray process."""

from typing import NoReturn

from ray.exceptions import RuntimeEnvSetupError

from workloads.errors import ExpertGateError, first_line


def raise_remote(error: Exception, what: str, remedy: str) -> NoReturn:
    """Pass on a message of our own as it is, and word any other fault as one."""
    cause = getattr(error, "cause", error)
    if isinstance(cause, ExpertGateError):
        raise cause from None
    raise ExpertGateError(f"{what} ({gist(cause)}). {remedy}") from error


def gist(error: BaseException) -> str:
    """A failure to set up an environment has its cause last, under a traceback."""
    if isinstance(error, RuntimeEnvSetupError):
        last = Exception(str(error).strip().splitlines()[-1])
        return f"Ray could not set up the job's environment: {first_line(last)}"
    return first_line(error)
