"""The process that runs a private Ray: `python -m orchestrator.runtime.head`.

It prints the cluster's address, and adds a node for each line of its standard input. When that
closes, it ends everything that it started. It closes however the parent ends, kill -9 included.
"""

import json
import os
import re
import signal
import sys
import tempfile
import uuid
from contextlib import AbstractContextManager, suppress
from typing import Any
from unittest import mock

import psutil


def main() -> None:
    import ray

    # Only the address goes to the parent; Ray's children inherit the other stream.
    report = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    # Not under TMPDIR, which may be too long a path for the sockets that Ray puts there.
    with tempfile.TemporaryDirectory(
        prefix="expertgate-", dir="/tmp", ignore_cleanup_errors=True
    ) as folder:
        try:
            with _no_usage_module(jobs := "--jobs" in sys.argv):
                ray.init(
                    "local",
                    include_dashboard=jobs,
                    log_to_driver=False,
                    _temp_dir=folder,
                    dashboard_port=0,
                )
            address = ray.get_runtime_context().gcs_address
            # As `ray start` does. Without it, a job joins whichever Ray it finds on the machine.
            ray._private.utils.write_ray_address(address, folder)
            print(address, ray._private.worker.get_dashboard_url() or "", file=report, flush=True)
            for line in sys.stdin:
                print(_add_node(address, folder, json.loads(line)), file=report, flush=True)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            _end_descendants()
    os._exit(0)  # Ray's exit handlers would wait for the cluster that has just gone


def _no_usage_module(jobs: bool) -> AbstractContextManager[object]:
    """One module of Ray's API server probes cloud metadata addresses and posts a usage report.

    It does so even with the dashboard and usage statistics off. So the server is not started or,
    for jobs, loads only others. Should Ray rename these, the patch fails and nothing starts.
    """
    from ray._private import node, services

    if not jobs:
        return mock.patch.object(node.Node, "start_api_server")
    start = services.start_ray_process

    def without(command: list[str], kind: str, *rest: Any, **options: Any) -> Any:
        only = (
            ["--modules-to-load=JobHead,NodeHead,ServeHead,StateHead"]
            if kind == "dashboard"
            else []
        )
        # The agent that runs jobs has a fixed port, which another Ray here may have taken.
        command = [re.sub(r"--listen-port=\d+", "--listen-port=0", part) for part in command]
        return start(command + only, kind, *rest, **options)

    return mock.patch.object(services, "start_ray_process", without)


def _add_node(address: str, folder: str, resources: dict[str, Any]) -> int:
    """Gives the process id of its raylet."""
    from ray._private import node, parameter

    options: dict[str, Any] = {
        "gcs_address": address,
        "temp_dir": folder,
        "object_store_memory": 256 << 20,
        "include_log_monitor": False,
        "dashboard_agent_listen_port": 0,
        # Each node unpacks a job's code afresh, and would delete it from under another.
        "runtime_env_dir_name": f"code-{uuid.uuid4().hex}",
    }
    added = node.Node(parameter.RayParams(**options, **resources), shutdown_at_exit=False)
    return int(added.all_processes["raylet"][0].process.pid)


def _end_descendants() -> None:
    """Freeze them all first, so that none can start another or be orphaned out of sight."""
    frozen: set[psutil.Process] = set()
    while fresh := set(psutil.Process().children(recursive=True)) - frozen:
        for process in fresh:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        frozen |= fresh
    for process in frozen:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(frozen, timeout=3)


if __name__ == "__main__":
    main()
