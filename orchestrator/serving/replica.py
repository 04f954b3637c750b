"""One Ray Serve replica: the backbone and the experts, with routes from the gate actors."""

import logging
import threading
import time
from collections.abc import Callable
from itertools import cycle
from typing import Any

import ray
import torch
from fastapi import FastAPI
from ray import serve

from orchestrator.discovery.inbox import Inbox
from orchestrator.gating.actors import GatePool
from orchestrator.inference.engine import Engine
from orchestrator.inference.experts import ExpertCache
from orchestrator.runtime import internals
from orchestrator.runtime.addresses import is_loopback
from orchestrator.runtime.gpus import use_reserved_gpu
from orchestrator.runtime.relay import Relay
from orchestrator.serving.batcher import Batcher, Decoder
from orchestrator.serving.http.app import build_api
from orchestrator.serving.http.auth import Access, OperatorKeys
from orchestrator.serving.http.listener import Address
from orchestrator.serving.inbox_writer import InboxWriter
from orchestrator.serving.metrics import MetricsBuffer
from orchestrator.serving.service import Service
from orchestrator.serving.settings import ServeSettings
from orchestrator.serving.sizing import ReplicaPlan
from orchestrator.serving.watcher import VersionWatcher
from orchestrator.store.keys import KeyRing
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_workload
from workloads.errors import ExpertGateError
from workloads.hardware import best_device

log = logging.getLogger("ray.serve")

METRICS_ACTOR = "metrics"
METRICS_TIMEOUT_SECONDS = 10
CONCURRENT_BATCHES = 2
REBALANCE_SECONDS = 10
POLL_SECONDS = 1
EXPIRE_SECONDS = 300
POLLS_PER_RETRY = 5
"""How often a version that cannot be served is tried again. Each try reads its new files."""


class Replica:
    """Builds a replica's Service, and keeps it up to date from background threads."""

    def __init__(
        self,
        settings: ServeSettings,
        keys: OperatorKeys,
        plan: ReplicaPlan,
        address: Address | None,
        relay: Relay | None,
    ) -> None:
        """Given an `address`, it listens there itself."""
        if relay:
            relay.forward_logs()
        use_reserved_gpu()
        store, self._address = Store(settings.store), address
        access = Access(keys, KeyRing(store.files), settings.namespace)
        # Checked here as well as by the command, since a config file can name any host.
        access.check_exposure(address[0] if address else internals.serve_http_host())
        if is_loopback(node := ray.util.get_node_ip_address()):
            internals.bind_replica_port_to(node)
        cores = max(1, internals.local_cpus() // plan.per_node)
        # A matrix product on all cores stalls whenever Ray or the event loop takes one of them, so
        # two batches on half the cores each are faster.
        concurrency = 1 if best_device().type == "cuda" else min(cores, CONCURRENT_BATCHES)
        torch.set_num_threads(cores // concurrency)

        workload, metrics = load_workload(store), MetricsBuffer()
        gates = GatePool(store.root, settings.gate_actors, serving=True, gpu=plan.gpus > 0)
        experts = ExpertCache(store, workload, settings.cache_mb << 20, metrics)
        held = {} if settings.at is None else {settings.namespace: settings.at}
        watcher = VersionWatcher(gates, experts, held, _call_metrics_actor("versions"))
        watcher.refresh()
        decoder = Decoder(workload, metrics, cores)
        batcher = Batcher(Engine(gates, experts), concurrency, cores)
        inbox = None
        if settings.inbox:
            place = Inbox.open(settings.inbox, settings.namespace)
            inbox = InboxWriter(place, settings, workload, metrics)
            _repeat(inbox.enforce_bounds, EXPIRE_SECONDS)
        self._service = Service(access, watcher, decoder, batcher, metrics, settings.timeout, inbox)
        self._experts, self._metrics = experts, metrics

        self._name = serve.get_replica_context().replica_id.unique_id
        self._reporting = threading.Lock()
        polls = cycle(range(POLLS_PER_RETRY))
        _repeat(lambda: watcher.refresh(retry=next(polls) == 0))
        _repeat(access.keys.refresh)
        _repeat(self._report_metrics)
        _repeat(lambda: watcher.damage.check(watcher.snapshots.values()))
        _repeat(
            lambda: gates.rebalance(each.version for each in watcher.snapshots.values()),
            REBALANCE_SECONDS,
        )

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_api(self._service, self._scrape, self._address)

    def _report_metrics(self) -> None:
        watcher = self._service.watcher
        versions = {name: each.version.number for name, each in watcher.snapshots.items()}
        gauges = {
            "version": versions.get(self._service.access.namespace, 0),
            "stale": bool(watcher.problems),
            "damaged_files": len(watcher.damage.faults),
            "expert_cache_bytes": self._experts.size_bytes,
        }
        with self._reporting:
            _call_metrics_actor("update", self._name, gauges, versions, self._metrics.drain())

    def _scrape(self, namespace: str | None) -> bytes:
        self._report_metrics()
        text: bytes = _call_metrics_actor("render", namespace)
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
