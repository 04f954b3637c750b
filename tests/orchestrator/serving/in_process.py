"""The application on a plain server in this process, where a test can stall it at will."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import requests
import uvicorn
from pydantic import SecretStr

from orchestrator.discovery.inbox import Inbox, prepare_inbox
from orchestrator.gating.router import Router
from orchestrator.inference.engine import Engine
from orchestrator.inference.experts import ExpertCache
from orchestrator.serving.batcher import Batcher, Decoder
from orchestrator.serving.http.app import build_api
from orchestrator.serving.http.auth import Access, OperatorKeys
from orchestrator.serving.inbox_writer import InboxWriter
from orchestrator.serving.metrics import MetricsActor, MetricsBuffer
from orchestrator.serving.service import Service
from orchestrator.serving.settings import ServeSettings
from orchestrator.serving.watcher import VersionWatcher
from orchestrator.store.keys import KeyRing
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_workload
from tests.support import eventually


class Server(NamedTuple):
    url: str
    service: Service

    def call(self, method, route, key=None, headers=None, **body):
        headers = ({"Authorization": f"Bearer {key}"} if key else {}) | (headers or {})
        return requests.request(method, self.url + route, headers=headers, timeout=60, **body)

    def send(self, images, key=None, **options):
        """Predict, and wait until the inbox has been written."""
        replies = [self.call("POST", "/predict", key, data=each, **options) for each in images]
        writer = self.service.inbox
        eventually(lambda: not (writer and writer._waiting.total()), pause=0.02)
        return replies


@contextmanager
def plain_server(watcher, experts, key=None, **options):
    store, metrics, totals = experts.store, MetricsBuffer(), MetricsActor()
    settings, inbox = ServeSettings(store=str(store.root), **options), None
    if settings.inbox:
        prepare_inbox(settings.inbox, store)
        place = Inbox.open(settings.inbox, settings.namespace)
        inbox = InboxWriter(place, settings, experts.workload, metrics)
    access = Access(OperatorKeys(key and SecretStr(key)), KeyRing(store.files), settings.namespace)
    decoder = Decoder(experts.workload, metrics, cores=2)
    batcher = Batcher(Engine(watcher.predictor().gates, experts))
    service = Service(access, watcher, decoder, batcher, metrics, settings.timeout, inbox)

    def scrape(namespace):
        state = dict.fromkeys(("version", "stale", "damaged_files", "expert_cache_bytes"), 0)
        totals.update("replica", state, {}, metrics.drain())
        return totals.render(namespace)

    server = uvicorn.Server(uvicorn.Config(build_api(service, scrape), log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        thread.submit(server.run, [listener])
        try:
            yield Server(f"http://127.0.0.1:{listener.getsockname()[1]}", service)
        finally:
            server.should_exit = True


def server_of(root, **options):
    experts = ExpertCache(store := Store(root), load_workload(store))
    return plain_server(VersionWatcher(Router(store.root), experts), experts, **options)
