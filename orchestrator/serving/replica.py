"""One Ray Serve replica: the backbone and the experts, with routes from the gate actors."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

import ray
import torch
from fastapi import FastAPI
from pydantic import SecretStr
from ray import serve

from orchestrator.gating.actors import GatePool
from orchestrator.inference.experts import ExpertCache
from orchestrator.runtime import internals
from orchestrator.runtime.addresses import is_loopback
from orchestrator.runtime.relay import Relay
from orchestrator.serving.batcher import Batcher, Decoder
from orchestrator.serving.http.app import build_api
from orchestrator.serving.http.auth import check_exposure
from orchestrator.serving.http.listener import Address
from orchestrator.serving.metrics import MetricsBuffer
from orchestrator.serving.service import Service
from orchestrator.serving.settings import ServeSettings
from orchestrator.serving.watcher import VersionWatcher
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_workload
from workloads.errors import ExpertGateError

log = logging.getLogger("ray.serve")

METRICS_ACTOR = "metrics"
METRICS_TIMEOUT_SECONDS = 10
CONCURRENT_BATCHES = 2
REBALANCE_SECONDS = 10
POLL_SECONDS = 1
RETRY_SECONDS = 5
"""The pause between tries at a version that cannot be served. Each try reads its new files."""


class Replica:
    """Builds a replica's Service, and keeps it up to date from background threads."""

    def __init__(
        self,
        settings: ServeSettings,
        key: SecretStr | None,
        per_node: int,
        address: Address | None,
        relay: Relay | None,
    ) -> None:
        """`per_node` replicas share a node's cores. Given an `address`, it listens there itself."""
        if relay:
            relay.forward_logs()
        # Checked here as well as by the command, since a config file can name any host.
        check_exposure(address[0] if address else internals.serve_http_host(), key)
        self._key, self._address = key, address
        if is_loopback(node := ray.util.get_node_ip_address()):
            internals.bind_replica_port_to(node)
        cores = max(1, internals.local_cpus() // per_node)
        # A matrix product on all cores stalls whenever Ray or the event loop takes one of them, so
        # two batches on half the cores each are faster.
        concurrency = 1 if torch.cuda.is_available() else min(cores, CONCURRENT_BATCHES)
        torch.set_num_threads(cores // concurrency)

        store, self._metrics = Store(settings.store), MetricsBuffer()
        workload = load_workload(store)
        self._gates = GatePool(store.root, settings.gate_actors, serving=True)
        self._experts = ExpertCache(store, workload, settings.cache_mb << 20, self._metrics)
        # A replica that joins starts where the others are, as the latest version may be damaged.
        first = settings.at if settings.at is not None else _call_metrics_actor("version")
        snapshot = store.served() if first is None else store.snapshot(first)
        self._watcher = watcher = VersionWatcher(snapshot, self._gates, self._experts)
        decoder, batcher = Decoder(workload, self._metrics, cores), Batcher(concurrency)
        self._service = Service(watcher, decoder, batcher, self._metrics, settings.timeout)

        self._name = serve.get_replica_context().replica_id.unique_id
        self._reporting = threading.Lock()
        if settings.at is None:
            watcher.refresh()
            _repeat(self._follow_store)
        _repeat(self._report_metrics)
        _repeat(lambda: watcher.damage.check(watcher.predictor.snapshot))
        _repeat(
            lambda: self._gates.rebalance(watcher.predictor.snapshot.version), REBALANCE_SECONDS
        )

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_api(self._service, self._key, self._scrape, self._address)

    def _follow_store(self) -> None:
        self._watcher.refresh()
        if self._watcher.problem:
            time.sleep(RETRY_SECONDS)

    def _report_metrics(self) -> None:
        gauges = {
            "version": self._watcher.version,
            "stale": self._watcher.problem is not None,
            "damaged_files": len(self._watcher.damage.faults),
            "expert_cache_bytes": self._experts.size_bytes,
        }
        with self._reporting:
            _call_metrics_actor("update", self._name, gauges, self._metrics.drain())

    def _scrape(self) -> bytes:
        self._report_metrics()
        text: bytes = _call_metrics_actor("render")
        return text


def _call_metrics_actor(method: str, *arguments: Any) -> Any:
    """Call the metrics actor. It is looked up each time, since Serve replaces one that has died."""
    try:
        call = getattr(serve.get_deployment_actor(METRICS_ACTOR), method).remote(*arguments)
        return ray.get(call, timeout=METRICS_TIMEOUT_SECONDS)
    except (ValueError, ray.exceptions.RayError) as error:
        raise ExpertGateError(
            "The actor that keeps the metrics is restarting.", "cluster_error"
        ) from error


def _repeat(step: Callable[[], None], seconds: float = POLL_SECONDS) -> None:
    """Run a step for ever on a background thread, with a pause after each run."""

    def loop() -> None:
        while True:
            try:
                step()
            except ExpertGateError as error:
                log.warning("%s", error)
            except Exception:  # the next run may succeed
                log.exception("A background step failed")
            time.sleep(seconds)

    threading.Thread(target=loop, daemon=True).start()
