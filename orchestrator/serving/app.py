"""The Ray Serve application."""

import asyncio
from pathlib import Path
from typing import Any

import ray
import torch
from fastapi import FastAPI
from pydantic import Field
from ray import serve

from orchestrator.gating.actors import GatePool
from orchestrator.prediction import Experts, Predictor
from orchestrator.runtime.addresses import is_loopback
from orchestrator.serving.api import build_api
from orchestrator.serving.guards import api_key, check_exposure
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_workload
from workloads.base import Json
from workloads.batching import BATCH_SIZE
from workloads.settings import Settings


class AppSettings(Settings):
    store: Path
    at: int | None = None
    """The version to serve; by default, the latest when a replica starts."""
    gate_actors: int | None = Field(None, ge=1)


def build(settings: AppSettings) -> serve.Application:
    """The builder that a Serve config file names. The key comes from the builder's environment."""
    # Replicas reserve no CPU, so that a small machine can learn while it serves.
    resources = {"num_cpus": 0, "num_gpus": 0.25 if ray.cluster_resources().get("GPU") else 0}
    deployment = serve.deployment(
        serve.ingress()(Replica), max_ongoing_requests=4 * BATCH_SIZE, ray_actor_options=resources
    )
    application: serve.Application = deployment.bind(settings, api_key())
    return application


class Replica:
    """Holds the backbone and the experts, and asks the gate actors for routes."""

    def __init__(self, settings: AppSettings, key: str | None) -> None:
        # Checked here as well as by the command, since a config file can name any host.
        client: Any = serve.context._get_global_client()
        check_exposure(client.http_config.host, key)
        _confine_internal_port()
        torch.set_num_threads(int(ray._private.utils.get_num_cpus()))
        store = Store(settings.store)
        snapshot = store.snapshot(settings.at)
        snapshot.check_not_empty()
        self._gates = GatePool(store.root, settings.gate_actors)
        self._predictor = Predictor(snapshot, self._gates, Experts(store, load_workload(store)))
        self._gates.load(snapshot.version)
        self._key = key

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_api(self._predictor, self._answer, self._key)

    async def check_health(self) -> None:
        self._gates.keep_alive()

    @serve.batch(max_batch_size=BATCH_SIZE, batch_wait_timeout_s=0)
    async def _answer(self, prepared: list[Any]) -> list[Json]:
        return await asyncio.to_thread(self._predictor.predict, prepared)


def _confine_internal_port() -> None:
    """Serve opens a replica's gRPC port on every interface, even when Ray keeps to loopback."""
    from ray.serve._private import replica

    if is_loopback(node := ray.util.get_node_ip_address()):
        listen: Any = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, address: listen(server, f"{node}:0")
