"""Rewords errors that come back from another Ray process."""

from typing import NoReturn

from ray.exceptions import RuntimeEnvSetupError

from workloads.errors import ErrorCode, ExpertGateError, first_line


def raise_remote(
    error: Exception, what: str, remedy: str, code: ErrorCode = "cluster_error"
) -> NoReturn:
    """Raise a remote ExpertGateError as it is, and wrap any other error in this wording."""
    cause = getattr(error, "cause", error)
    if isinstance(cause, ExpertGateError):
        raise cause from None
    raise ExpertGateError(f"{what} ({summarise_error(cause)}). {remedy}", code) from error


def summarise_error(error: BaseException) -> str:
    """Return one line for an error. For a runtime environment's, the cause is the last line."""
    if isinstance(error, RuntimeEnvSetupError):
        last = Exception(str(error).strip().splitlines()[-1])
        return f"Ray could not set up the job's environment: {first_line(last)}"
    return first_line(error)
