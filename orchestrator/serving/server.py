"""Runs the application on the connected cluster for the length of a block."""

import logging
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import ray
from ray import serve
from ray.serve.exceptions import RayServeException

from orchestrator.gating.actors import NAMESPACE
from orchestrator.progress import Progress, begin
from orchestrator.runtime.addresses import family
from orchestrator.runtime.nodes import alive_nodes, is_autoscaled
from orchestrator.runtime.relay import Relay
from orchestrator.runtime.reservations import Demand, await_room, counted
from orchestrator.serving.app import application, prepare
from orchestrator.serving.http.auth import Access, OperatorKeys, api_key, process_key
from orchestrator.serving.settings import ServeSettings
from orchestrator.serving.sizing import ReplicaPlan
from orchestrator.store.keys import KeyRing
from workloads.errors import ExpertGateError, first_line
from workloads.spelling import option

log = logging.getLogger(__name__)

GRACE_SECONDS = 5


def check_settings(settings: ServeSettings, host: str) -> None:
    """Refuse what cannot be served, or not safely on this host, before Ray is started."""
    keys = KeyRing(prepare(settings).files)
    Access(OperatorKeys(api_key()), keys, settings.namespace).check_exposure(host)


@contextmanager
def claimed_port(host: str, port: int) -> Iterator[int]:
    """Check that it is possible to listen here. Port 0 picks a free one.

    The port stays bound, so that neither another `serve` nor one of Ray's many sockets is given it.
    Only Serve, which asks for SO_REUSEPORT, can share it.
    """
    with ExitStack() as stack:
        try:
            holder = stack.enter_context(socket.socket(family(host)))
            # Of two commands, only one can listen. It hands the port on without letting go.
            with socket.create_server((host, port), family=family(host)) as claim:
                claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
                holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
                # Needed to bind past a closed server's connections, but it would let others bind.
                holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                holder.bind(claim.getsockname())
                holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        except OSError as error:
            raise ExpertGateError(
                f"Cannot listen on {host}:{port} ({first_line(error)}). "
                f"Choose another {option('port')} or {option('host')}.",
                "conflict",
            ) from None
        yield holder.getsockname()[1]


@contextmanager
def claimed_cluster() -> Iterator[None]:
    """Reserve the cluster's Serve instance for a block, or refuse if it is in use.

    Serve has one HTTP address for each cluster. Its status shows a server only once that is up, so
    a named actor marks one that is starting.
    """
    in_use = ExpertGateError(
        "Ray Serve is already running on this cluster, at an address of its own. "
        "Stop it with `serve shutdown`, or add the ensemble to its config file.",
        "conflict",
    )

    class Claim:
        """Holds the name, and ends with this command. Being local, it needs nothing imported."""

    claim: Any = ray.remote(Claim)
    try:
        actor = claim.options(name="serve", namespace=NAMESPACE, num_cpus=0).remote()
    except ValueError:
        raise in_use from None
    try:
        if (status := serve.status()).applications or status.proxies:
            raise in_use
        yield
    finally:
        ray.kill(actor)


@contextmanager
def running(
    settings: ServeSettings, plan: ReplicaPlan, host: str, port: int, progress: Progress
) -> Iterator[str]:
    """Deploy the application for a block, and provide its URL once it answers."""
    if plan.gpus:
        what = f"{counted(settings.replicas, 'replica')} with {plan.gpus:.2g} of a GPU each"
        await_room(Demand(settings.replicas, 0, plan.gpus), what, progress)
    begin(progress, "starting Ray Serve")
    alone = len(alive_nodes()) == 1 and plan.max_replicas == 1 and not is_autoscaled()
    relay = Relay() if log.isEnabledFor(logging.INFO) else None
    keys = OperatorKeys(api_key(), process_key())
    ensemble = application(settings, plan, keys, (host, port) if alone else None, relay)
    # Replicas time their own requests. This is for those that no replica takes.
    http = {"host": host, "port": port, "request_timeout_s": settings.timeout + GRACE_SECONDS}
    try:
        try:
            serve.start(proxy_location="Disabled" if alone else "HeadOnly", http_options=http)
            serve.run(ensemble, name="ensemble")
        except (RayServeException, RuntimeError) as error:
            cause = str(error).strip().splitlines()[-1]
            raise ExpertGateError(
                f"Ray Serve could not start the ensemble: {cause}", "cluster_error"
            ) from error
        with relay.receiving() if relay else nullcontext():
            yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    finally:
        serve.shutdown()
