import shutil
from collections import Counter

import pytest
import torch

from orchestrator.gating import cache, router
from orchestrator.gating.index import FullScan, Shard
from orchestrator.gating.mean_index import MeanIndex
from orchestrator.gating.router import Router
from orchestrator.gating.routes import Route, Scope
from orchestrator.store import index_files
from orchestrator.store.disk import Disk
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_weights
from tests.orchestrator.gating.many import TASKS, add_gate, inputs, many_gates
from tests.orchestrator.store.operations import gc
from tests.support import file_of
from workloads.errors import ExpertGateError


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return many_gates(tmp_path_factory.mktemp("many")).root


@pytest.fixture
def store(original, tmp_path):
    return Store(shutil.copytree(original, tmp_path / "store"))


@pytest.fixture(autouse=True)
def small_pages_on_a_cpu(monkeypatch):
    monkeypatch.setattr(index_files, "PAGE", 8)
    monkeypatch.setattr(router, "best_device", lambda: torch.device("cpu"))


@pytest.fixture
def gates_read(monkeypatch):
    read, get = [], Store.get
    monkeypatch.setattr(Store, "get", lambda self, name: read.append(name) or get(self, name))
    return read


def routes(store, features, gates=None):
    scopes = [Scope(store.version())] * len(features)
    return (gates or Router(store.root)).route(features, scopes)


def winners(store, features):
    return [route.contenders for route in routes(store, features)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_shortlist_gives_what_the_full_scan_does(store, monkeypatch, device):
    monkeypatch.setattr(router, "best_device", lambda: torch.device(device))
    version, x, found = store.version(), inputs(store), []
    for limit, kind in [(TASKS - 1, MeanIndex), (TASKS, FullScan)]:
        monkeypatch.setattr(index_files, "MAX_FULL_SCAN", limit)
        gates = Router(store.root)
        assert isinstance(gates.index(version), kind)
        totals = gates.total_errors(version, x[:1], include="299")
        best = [route.contenders for route in routes(store, x, gates)]
        found.append((best, [totals["0"], totals["299"]]))
    (ours, our_totals), (right, totals) = found
    assert ours == right
    assert our_totals == pytest.approx(totals, rel=1e-3)


def test_a_new_process_and_a_change_each_read_few_gates(store, gates_read):
    Router(store.root).load(store.version())
    assert len(set(gates_read)) == TASKS
    gates_read.clear()
    (gates := Router(store.root)).load(store.version())
    gates.load(add_gate(store, 1000))
    gates.load(store.remove("3").version)
    assert len(set(gates_read)) < TASKS / 5
    assert set(gates.index(store.version()).tasks) == {*map(str, range(TASKS)), "1000"} - {"3"}


def test_a_full_scan_reads_only_a_new_gate(store, gates_read, monkeypatch):
    monkeypatch.setattr(index_files, "MAX_FULL_SCAN", 2 * TASKS)
    before = (gates := Router(store.root)).index(store.version())
    gates_read.clear()
    added = gates.index(add_gate(store, 1000))
    assert len(gates_read) == len(set(added.stacks) - set(before.stacks)) == 1


def test_damaged_index_files_are_made_again(store):
    before = winners(store, x := inputs(store))
    sound = {path: path.read_bytes() for path in store.root.glob("index/*")}
    for path, content in sound.items():
        path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert winners(store, x) == before
    assert {path: path.read_bytes() for path in sound} == sound


def test_a_store_that_cannot_be_written_still_answers(store, monkeypatch):
    def refuse(*_):
        raise ExpertGateError("It is read-only.", "storage_error")

    with monkeypatch.context() as patch:
        patch.setattr(Disk, "create", refuse)
        answers = winners(store, x := inputs(store))
    assert not (store.root / "index").exists()
    assert answers == winners(store, x)


def test_a_damaged_gate_fails_only_the_inputs_that_are_near_it(store):
    x = inputs(store)
    Router(store.root).load(store.version())
    file_of(store.root, store.snapshot().task("7"), "gate").write_bytes(b"")
    found = routes(store, x)
    assert "does not match its checksum" in str(found[7])
    assert sum(isinstance(route, Route) for route in found) > TASKS / 2


def test_gc_leaves_nothing_of_a_removed_task_in_the_index(store):
    (gates := Router(store.root)).load(store.version())
    before = set(store.root.glob("index/*"))
    store.remove("3")
    gc(store)
    assert len(before - set(store.root.glob("index/*"))) == 1
    assert "3" not in gates.index(store.version()).tasks


def test_gates_are_loaded_within_a_bound(store, monkeypatch):
    expected = winners(store, x := inputs(store))
    one = load_weights(store, store.snapshot().task("0").gate)
    monkeypatch.setattr(cache, "GATE_BYTES", bound := 20 * sum(t.nbytes for t in one.values()))
    gates = Router(store.root)
    assert [route.contenders for route in routes(store, x, gates)] == expected
    assert bound / 2 < gates._cache._gates.currsize <= bound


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
