"""Launches a private Ray, which stays on loopback, reports nothing, and exits with its parent."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from workloads.errors import ExpertGateError
from workloads.spelling import option

ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this is what keeps Ray on loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or `uv run` uploads the working folder to the workers
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # a process for each job, of use only in a cloud
}


@dataclass(frozen=True)
class PrivateRay:
    """A handle on a running private cluster."""

    _head: subprocess.Popen[str]
    address: str
    dashboard: str = ""
    """HOST:PORT, if it takes jobs."""

    def add_node(self, cpus: int, gpus: int = 0, **options: Any) -> int:
        """Add a node on this machine that declares these resources. Returns its raylet's PID."""
        assert self._head.stdin
        assert self._head.stdout
        options |= {"num_cpus": cpus, "num_gpus": gpus}
        print(json.dumps(options), file=self._head.stdin, flush=True)
        return int(self._head.stdout.readline())


@contextmanager
def private_ray(**options: Any) -> Iterator[PrivateRay]:
    """Run a cluster of one node for a block. It takes the options of `starting_private_ray`."""
    with starting_private_ray(**options) as started:
        yield started()


@contextmanager
def starting_private_ray(
    jobs: bool = False, cpus: int | None = None, autoscaler: dict[str, Any] | None = None
) -> Iterator[Callable[[], PrivateRay]]:
    """Start a cluster, and provide a function that waits until it is up.

    It has the Jobs API or an autoscaler's config if that is wanted. It runs in a process and a
    session of its own, so that its settings do not leak into the caller's environment and Ctrl-C
    reaches only the caller.
    """
    options = json.dumps({"jobs": jobs, "cpus": cpus, "autoscaler": autoscaler})
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "orchestrator.runtime.head", options],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=os.environ | ENVIRONMENT,
            text=True,
            start_new_session=True,
        ) as head,
    ):

        @cache
        def started() -> PrivateRay:
            assert head.stdout
            if not (addresses := head.stdout.readline().split()):
                log.seek(0)
                last = (log.read().strip() or "no reason given").splitlines()[-1]
                raise ExpertGateError(
                    f"A local Ray could not start ({last}). Check the free memory and the space "
                    f"in /tmp, or join a cluster with {option('address')}.",
                    "cluster_error",
                )
            return PrivateRay(head, *addresses)

        try:
            yield started
        finally:
            head.terminate()
            head.wait()
