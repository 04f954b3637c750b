from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from orchestrator.gating import index, router
from orchestrator.gating.index import Shard
from orchestrator.gating.router import Router
from orchestrator.store.records import Task
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_weights, serialise
from workloads.settings import GateSettings

TASKS, WIDTH = 300, 96


def add_gate(store, number):
    generator = torch.Generator().manual_seed(number)
    axes = torch.linalg.qr(torch.randn(WIDTH, 24, generator=generator)).Q.T
    gate = {
        "means": F.layer_norm(torch.randn(2 + number % 3, WIDTH, generator=generator), [WIDTH]),
        "shifts": torch.zeros(1, WIDTH),
        "encoder": axes * torch.linspace(0.3, 0.9, 24)[:, None],
        "scale": torch.tensor(1.0),
    }
    digest = store.put(serialise(gate))
    fields = {"relatives": {}, "takes_from": {}, "parent": None, "transfer": "head", "reason": ""}
    task = Task(name=str(number), gate=digest, expert=digest, **fields, losses={}, details={})
    return store.commit(task).version


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = Store.create(tmp_path_factory.mktemp("many"), "any", {}, b"", GateSettings())
    for number in range(TASKS):
        add_gate(store, number)
    return store


@pytest.fixture(autouse=True)
def on_a_cpu(monkeypatch):
    monkeypatch.setattr(router, "best_device", lambda: torch.device("cpu"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_shortlist_gives_what_the_full_scan_does(store, monkeypatch, device):
    snapshot = store.snapshot(TASKS)
    means = torch.stack([load_weights(store, t.gate)["means"][0] for t in snapshot.tasks.values()])
    x = means + 1.2 * torch.randn(means.shape, generator=torch.Generator().manual_seed(0))
    short = Router(store.root).index(snapshot.version)
    monkeypatch.setattr(index, "MAX_FULL_SCAN", TASKS)
    monkeypatch.setattr(router, "best_device", lambda: torch.device(device))
    full = Router(store.root).index(snapshot.version)
    assert (short.is_coarse, full.is_coarse) == (True, False)

    for (ours, *_), (right, *_) in zip(short.top_k(x), full.top_k(x), strict=True):
        assert ours == (pytest.approx(right.error, rel=1e-3), right.task)
    ours, right = (held.total_errors(x[:1], include="299") for held in (short, full))
    for task in ("0", "299"):
        assert ours[task] == pytest.approx(right[task], rel=1e-3)


def test_a_change_reads_one_file_and_stacks_one_page(store, monkeypatch):
    gates = Router(store.root)
    before = gates.index(store.snapshot().version)
    read, get = [], Store.get
    monkeypatch.setattr(Store, "get", lambda self, digest: read.append(digest) or get(self, digest))
    added = gates.index(add_gate(store, 1000))
    removed = gates.index(store.remove("3").version)
    assert len(read) == 1
    assert len(before.pages) > 2
    assert len(set(added.pages) - set(before.pages)) == 1
    assert len(set(removed.pages) - set(added.pages)) == 1
    assert set(removed.tasks) == set(before.tasks) - {"3"} | {"1000"}


def test_shards_are_even_and_only_a_lost_ones_gates_move():
    def owners(*actors):
        return {
            (task, actor)
            for task in map(str, range(3000))
            for actor in actors
            if Shard(actor, actors).includes(task)
        }

    three, two = owners("a", "b", "c"), owners("a", "b")
    assert len(three) == len(two) == 3000
    assert min(Counter(actor for _, actor in three).values()) > 900
    assert {actor for _, actor in three - two} == {"c"}
