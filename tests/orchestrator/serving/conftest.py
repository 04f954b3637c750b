import pytest

from orchestrator.gating.router import Router
from orchestrator.inference.experts import ExpertCache
from orchestrator.serving.watcher import VersionWatcher
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_workload


@pytest.fixture
def store(learned_copy):
    return Store(learned_copy)


@pytest.fixture
def experts(store):
    return ExpertCache(store, load_workload(store))


@pytest.fixture
def watcher(store, experts):
    """With the gates in this process."""
    return VersionWatcher(store.snapshot(), Router(store.root), experts)
