"""The process that runs a private Ray: `python -m orchestrator.runtime.head`.

It prints the cluster's address, waits for its standard input to close, and then ends everything
that it started. The input closes however the parent ends, kill -9 included.
"""

import os
import signal
import sys
import tempfile
from contextlib import suppress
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
            # Even with the dashboard and usage statistics off, Ray starts an API server whose
            # only work is to probe cloud metadata addresses and post a usage report. No setting
            # stops it. Should Ray rename this method, the patch fails and nothing starts.
            with mock.patch.object(ray._private.node.Node, "start_api_server"):
                ray.init("local", include_dashboard=False, log_to_driver=False, _temp_dir=folder)
            print(ray.get_runtime_context().gcs_address, file=report, flush=True)
            sys.stdin.read()
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            _end_descendants()
    os._exit(0)  # Ray's exit handlers would wait for the cluster that has just gone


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
