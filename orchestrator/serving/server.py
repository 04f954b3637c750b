"""Runs the application on the connected cluster for the length of a block."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from ray import serve
from ray.serve.exceptions import RayServeException

from orchestrator.runtime.addresses import family
from orchestrator.runtime.nodes import attainable
from orchestrator.serving.app import application
from orchestrator.serving.guards import api_key, check_exposure
from orchestrator.serving.settings import ServeSettings
from orchestrator.serving.sizing import size
from workloads.errors import ExpertGateError, first_line

GRACE_SECONDS = 5


@contextmanager
def claimed_port(host: str, port: int) -> Iterator[int]:
    """Check that it is safe and possible to listen here. Port 0 picks a free one.

    The port stays bound, so that none of Ray's many sockets is given it before Serve shares it.
    """
    check_exposure(host, api_key())
    try:
        with socket.create_server((host, port), family=family(host)) as trial:
            address = trial.getsockname()
    except OSError as error:
        raise ExpertGateError(
            f"Cannot listen on {host}:{port} ({first_line(error)}). "
            "Choose another --port or --host."
        ) from None
    with socket.socket(family(host)) as holder:
        for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
            holder.setsockopt(socket.SOL_SOCKET, option, 1)
        holder.bind(address)
        yield address[1]


@contextmanager
def running(settings: ServeSettings, host: str, port: int) -> Iterator[str]:
    """Gives the server's URL once it answers."""
    # Serve has one address for each cluster, and one application at each route.
    if (status := serve.status()).applications or status.proxies:
        raise ExpertGateError(
            "Ray Serve is already running on this cluster, at an address of its own. "
            "Stop it with `serve shutdown`, or add the ensemble to its config file."
        )
    alone = len(nodes := attainable()) == 1 and size(settings, nodes).most == 1
    ensemble = application(settings, (host, port) if alone else None)
    # Replicas time their own requests. This is for those that no replica takes.
    http = {"host": host, "port": port, "request_timeout_s": settings.timeout + GRACE_SECONDS}
    try:
        try:
            serve.start(proxy_location="Disabled" if alone else "HeadOnly", http_options=http)
            serve.run(ensemble, name="ensemble")
        except (RayServeException, RuntimeError) as error:
            cause = str(error).strip().splitlines()[-1]
            raise ExpertGateError(f"Ray Serve could not start the ensemble: {cause}") from error
        yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    finally:
        serve.shutdown()
