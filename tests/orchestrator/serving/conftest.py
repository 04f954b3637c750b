import pytest

from orchestrator.experts import Experts
from orchestrator.gating.shard import GateShard
from orchestrator.serving.live import Live
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_workload


@pytest.fixture
def store(learned_copy):
    return Store(learned_copy)


@pytest.fixture
def experts(store):
    return Experts(store, load_workload(store))


@pytest.fixture
def live(store, experts):
    """With the gates in this process."""
    return Live(store.snapshot(), GateShard(store.root), experts)
