"""Runs a command on a cluster, through the Ray Jobs API."""

import asyncio
import shlex
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from ray.exceptions import AuthenticationError
from ray.job_submission import JobStatus, JobSubmissionClient

from orchestrator.runtime.cluster import silenced_logs
from orchestrator.runtime.code import copy_code
from orchestrator.runtime.environment import environment
from workloads.errors import ExpertGateError, first_line


class Job:
    """A command that has been submitted to a cluster."""

    def __init__(self, url: str, arguments: Sequence[str], variables: dict[str, str]) -> None:
        """Submit `expertgate ARGUMENTS`, with this machine's copy of the code."""
        if not url.startswith(("http://", "https://")):
            raise ExpertGateError(
                f"{url} is not the URL of a Ray dashboard. Give one such as http://127.0.0.1:8265.",
                "invalid_option",
            )
        # Ray lets this variable overrule the address that it is given.
        with (
            environment(RAY_API_SERVER_ADDRESS=url),
            silenced_logs(),
            tempfile.TemporaryDirectory() as folder,
        ):
            try:
                self._client = JobSubmissionClient(url)
                self.id = self._client.submit_job(
                    entrypoint=shlex.join(["python", "-m", "orchestrator", *arguments]),
                    runtime_env={
                        "working_dir": str(copy_code(Path(folder))),
                        "env_vars": variables,
                    },
                )
            except AuthenticationError:
                raise ExpertGateError(
                    f"The cluster at {url} did not accept this machine's token. "
                    "Put the cluster's own in RAY_AUTH_TOKEN, or in ~/.ray/auth_token.",
                    "cluster_error",
                ) from None
            except (OSError, RuntimeError) as error:
                raise ExpertGateError(
                    f"Cannot submit to {url} ({first_line(error)}). "
                    "Check the address, and that the dashboard's port is forwarded to here.",
                    "cluster_error",
                ) from None

    def follow(self, write: Callable[[str], object]) -> int:
        """Pass the job's log to `write` until it ends, and return its exit status."""

        async def tail() -> None:
            async for text in self._client.tail_job_logs(self.id):
                write(text)

        try:
            with silenced_logs():
                asyncio.run(tail())
            info = self._client.get_job_info(self.id)
        except (OSError, RuntimeError) as error:
            raise self._lost(first_line(error)) from None
        if not info.status.is_terminal():
            raise self._lost("the log was cut off")
        if info.status != JobStatus.SUCCEEDED and (info.driver_exit_code or 0) <= 0:
            cause = first_line(Exception(info.message or info.status))
            raise ExpertGateError(
                f"The job {self.id} did not finish ({cause}). Submit it again.", "cluster_error"
            )
        return info.driver_exit_code or 0

    def _lost(self, cause: str) -> ExpertGateError:
        return ExpertGateError(
            f"Lost touch with the job ({cause}), which may still be running. "
            f"Follow it with `ray job logs --follow {self.id}`.",
            "cluster_error",
        )
