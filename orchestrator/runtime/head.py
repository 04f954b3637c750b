"""The process that runs a private Ray: `python -m orchestrator.runtime.head OPTIONS`.

It prints the cluster's address, and adds a node for each line of its standard input. When that
closes, it ends everything that it started. It closes however the parent ends, kill -9 included.
"""

import json
import os
import signal
import sys
import tempfile
from contextlib import suppress

import psutil

from orchestrator.runtime import internals


def main() -> None:
    """Run the head until standard input closes."""
    # Only the address goes to the parent; Ray's children inherit the other stream.
    report = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    # Not under TMPDIR, which may be too long a path for the sockets that Ray puts there.
    with tempfile.TemporaryDirectory(
        prefix="expertgate-", dir="/tmp", ignore_cleanup_errors=True
    ) as folder:
        try:
            options = json.loads(sys.argv[1])
            with (
                internals.without_usage_reporting(options["jobs"]),
                internals.with_autoscaler(options["autoscaler"], folder),
            ):
                address = internals.start_head(folder, options["jobs"], options["cpus"])
            print(address, internals.dashboard_url(), file=report, flush=True)
            for line in sys.stdin:
                pid = internals.start_node(address, folder, json.loads(line))
                print(pid, file=report, flush=True)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            _end_descendants()
    os._exit(0)  # Ray's exit handlers would wait for the cluster that has just gone


def _end_descendants() -> None:
    """Kill every descendant. All are suspended first, so that none can start another meanwhile."""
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
