"""One Ray Serve replica: the backbone and the experts, with routes from the gate actors."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import ray
import torch
from fastapi import FastAPI
from pydantic import SecretStr
from ray import serve

from orchestrator.experts import Experts
from orchestrator.gating.actors import GatePool
from orchestrator.runtime.addresses import is_loopback
from orchestrator.serving.api import build_api
from orchestrator.serving.direct import Address
from orchestrator.serving.engine import Engine
from orchestrator.serving.guards import check_exposure
from orchestrator.serving.live import Live
from orchestrator.serving.metrics import Tally
from orchestrator.serving.service import Service
from orchestrator.serving.settings import ServeSettings
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_workload
from workloads.errors import ExpertGateError

BOARD = "board"
BOARD_SECONDS = 10
LANES = 2
NODE_SECONDS = 10
POLL_SECONDS = 1
RETRY_POLLS = 5
"""Between tries at a version that cannot be served, each of which reads its new files."""


class Replica:
    def __init__(
        self, settings: ServeSettings, key: SecretStr | None, per_node: int, direct: Address | None
    ) -> None:
        # Checked here as well as by the command, since a config file can name any host.
        client: Any = serve.context._get_global_client()
        check_exposure(direct[0] if direct else client.http_config.host, key)
        self._direct = direct
        _confine_internal_port()
        cores = max(1, int(ray._private.utils.get_num_cpus()) // per_node)
        # Threads that share one product all wait whenever Ray or the event loop takes a core.
        lanes = 1 if torch.cuda.is_available() else min(cores, LANES)
        torch.set_num_threads(cores // lanes)

        store, tally = Store(settings.store), Tally()
        self._gates = GatePool(store.root, settings.gate_actors, serving=True)
        on_load = partial(tally.note, "expert_load_seconds")
        self._experts = Experts(store, load_workload(store), settings.cache_mb << 20, on_load)
        # A replica that joins starts where the others are: the latest version may be damaged.
        first = settings.at if settings.at is not None else _ask_board("version")
        self._live = Live(store.snapshot(first), self._gates, self._experts)
        engine = Engine(self._experts, tally, cores, lanes)
        self._service, self._key = Service(self._live, engine, tally, settings.timeout), key

        self._name = serve.get_replica_context().replica_id.unique_id
        self._posting = threading.Lock()
        if settings.at is None:
            self._live.refresh()
            _repeat(self._follow)
        _repeat(self._post)
        _repeat(lambda: self._live.damage.check(self._live.predictor.snapshot))
        _repeat(lambda: self._gates.rebalance(self._live.predictor.snapshot.version), NODE_SECONDS)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_api(self._service, self._key, self._scrape, self._direct)

    def _follow(self) -> None:
        self._live.refresh()
        if self._live.problem:
            time.sleep(RETRY_POLLS * POLL_SECONDS)

    def _post(self) -> None:
        state = {
            "version": self._live.version,
            "stale": self._live.problem is not None,
            "damaged_files": len(self._live.damage.faults),
            "expert_cache_bytes": self._experts.held_bytes,
        }
        with self._posting:
            _ask_board("post", self._name, state, self._service.tally.drain())

    def _scrape(self) -> bytes:
        self._post()
        text: bytes = _ask_board("render")
        return text


def _ask_board(method: str, *arguments: Any) -> Any:
    """It is looked up each time, since Serve replaces one that has died."""
    try:
        call = getattr(serve.get_deployment_actor(BOARD), method).remote(*arguments)
        return ray.get(call, timeout=BOARD_SECONDS)
    except (ValueError, ray.exceptions.RayError) as error:
        raise ExpertGateError("The actor that keeps the metrics is restarting.") from error


def _repeat(step: Callable[[], None], seconds: float = POLL_SECONDS) -> None:
    def loop() -> None:
        while True:
            with suppress(ExpertGateError):
                step()
            time.sleep(seconds)

    threading.Thread(target=loop, daemon=True).start()


def _confine_internal_port() -> None:
    """Serve opens a replica's gRPC port on every interface, even when Ray keeps to loopback."""
    from ray.serve._private import replica

    if is_loopback(node := ray.util.get_node_ip_address()):
        listen: Any = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, address: listen(server, f"{node}:0")
