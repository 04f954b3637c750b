"""Runs the application on the connected cluster for the length of a block."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from ray import serve
from ray.serve.exceptions import RayServeException

from orchestrator.runtime.cluster import is_loopback
from orchestrator.serving.app import API_KEY_VARIABLE, AppSettings, build
from workloads.errors import ExpertGateError, first_line


def claim_port(host: str, port: int) -> int:
    """Check that it is safe and possible to listen here. Port 0 picks a free one."""
    if not is_loopback(host) and not os.environ.get(API_KEY_VARIABLE):
        raise ExpertGateError(
            f"Serving on {host} would let other machines use the ensemble. "
            f"Set {API_KEY_VARIABLE} to a secret first, or leave out --host."
        )
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, port), family=family) as trial:
            return int(trial.getsockname()[1])
    except OSError as error:
        raise ExpertGateError(
            f"Cannot listen on {host}:{port} ({first_line(error)}). "
            "Choose another --port or --host."
        ) from None


@contextmanager
def running(settings: AppSettings, host: str, port: int) -> Iterator[str]:
    """Gives the server's URL once it answers."""
    # Serve has one address for each cluster, and one application at each route.
    if (status := serve.status()).applications or status.proxies:
        raise ExpertGateError(
            "Ray Serve is already running on this cluster, at an address of its own. "
            "Stop it with `serve shutdown`, or add the ensemble to its config file."
        )
    try:
        try:
            serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": port})
            serve.run(build(settings), name="ensemble")
        except (RayServeException, RuntimeError) as error:
            cause = str(error).strip().splitlines()[-1]
            raise ExpertGateError(f"Ray Serve could not start the ensemble: {cause}") from error
        yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    finally:
        serve.shutdown()
