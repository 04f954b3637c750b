import threading
from contextlib import ExitStack

import pytest

from orchestrator.gating.router import Router
from orchestrator.inference.experts import ExpertCache
from orchestrator.serving.watcher import VersionWatcher
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_workload
from tests.orchestrator.serving.in_process import plain_server


@pytest.fixture
def store(learned_copy):
    return Store(learned_copy)


@pytest.fixture
def experts(store):
    return ExpertCache(store, load_workload(store))


@pytest.fixture
def watcher(store, experts):
    """With the gates in this process."""
    return VersionWatcher(Router(store.root), experts)


@pytest.fixture
def start(watcher, experts):
    """Starts the application on a plain server, and gives its URL."""
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(plain_server(watcher, experts, **options)).url


@pytest.fixture
def backbone(experts, monkeypatch):
    """The backbone waits until this is set."""
    go, encode = threading.Event(), experts.workload.encode
    monkeypatch.setattr(experts.workload, "encode", lambda batch: go.wait(60) and encode(batch))
    yield go
    go.set()
