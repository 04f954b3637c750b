import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ray
import torch

import orchestrator
import workloads
from orchestrator import Ensemble
from orchestrator.gating.actors import NAMESPACE, GatePool
from orchestrator.gating.index import FullScan, Shard
from orchestrator.gating.router import Router
from orchestrator.gating.routes import Scope
from orchestrator.runtime.cluster import connected
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_weights
from orchestrator.store.versions import Version
from tests.orchestrator.gating.many import inputs, many_gates
from tests.support import agree, eventually, json_lines, learn_here, run, shapes

pytestmark = pytest.mark.ray


@pytest.fixture
def store(learned, cluster):
    with connected(cluster):
        yield Store(learned)


def class_means(store):
    tasks = store.snapshot().tasks.values()
    return torch.stack([load_weights(store, task.gate)["means"][0] for task in tasks])


def winners(gates, store, at=None):
    features = class_means(store)
    routes = gates.route(features, [Scope(store.snapshot(at).version)] * len(features))
    return [max(route.probabilities, key=route.probabilities.get) for route in routes]


def test_evaluation_through_two_actors_matches_that_in_process(learned, data, cluster):
    command = ["evaluate", *data.iterdir(), "--store", learned, "--json"]
    through_actors = json_lines(run(*command, "--address", cluster, "--gate-actors", 2))
    assert through_actors == json_lines(run(*command))
    with connected(cluster):
        names = [actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True)]
        assert {name[-6:] for name in names} >= {"1-of-2", "2-of-2"}


def test_each_gate_is_in_exactly_one_actor(store):
    version, features = store.snapshot().version, class_means(store)
    pool = GatePool(store.root, 2)
    names = tuple(pool.actors)
    held = [actor.load.remote(Shard(name, names), version) for name, actor in pool.actors.items()]
    assert (len(held), sum(ray.get(held))) == (2, 3)
    expected = Router(store.root).total_errors(version, features)
    assert pool.total_errors(version, features) == pytest.approx(expected, rel=1e-4)


def test_two_actors_share_an_index_of_many_gates(tmp_path, cluster):
    store = many_gates(tmp_path)
    features, version = inputs(store), store.version()
    with connected(cluster):
        ours, right = (
            [route.contenders for route in gates.route(features, [Scope(version)] * len(features))]
            for gates in (GatePool(store.root, 2), Router(store.root))
        )
    assert ours == right


def test_actors_answer_for_exactly_the_version_named(store):
    pool = GatePool(store.root, 2)
    assert winners(pool, store) == ["shapes", "stripes", "digits"]
    assert winners(pool, store, at=1) == ["shapes"] * 3
    scopes = [Scope(Version(3, "of another store")), *[Scope(store.snapshot().version)] * 2]
    wrong, *others = pool.route(class_means(store), scopes)
    assert "not the one that was opened" in str(wrong)
    assert [route.contenders for route in others] == [("stripes",), ("digits",)]


@pytest.mark.parametrize("killed", [0, 1], ids=["the one called", "its peer"])
def test_a_killed_actor_reloads_from_the_store(store, killed):
    pool = GatePool(store.root, 2)
    before = winners(pool, store)
    ray.kill(list(pool.actors.values())[killed])
    assert winners(pool, store) == before


def test_an_idle_actor_is_released_and_comes_back_when_wanted(learned_copy, cluster):
    def named():
        actors = ray.util.list_named_actors(all_namespaces=True)
        return {actor["name"] for actor in actors if actor["namespace"] == NAMESPACE}

    with connected(cluster):
        others, store = named(), Store(learned_copy)
        pool = GatePool(store.root, 1, idle_seconds=2)
        before = winners(pool, store)
        deadline = time.monotonic() + 120
        while named() - others:
            assert time.monotonic() < deadline, "the actor was never released"
            time.sleep(0.2)
        assert winners(pool, store) == before


def test_two_stores_on_one_cluster_have_actors_of_their_own(store, learned_copy):
    (other := Store(learned_copy)).remove("shapes")
    ours, theirs = GatePool(store.root, 1), GatePool(other.root, 1)
    assert not ours.actors.keys() & theirs.actors.keys()
    assert winners(theirs, other) == ["stripes", "digits"]
    assert winners(ours, store) == ["shapes", "stripes", "digits"]


def test_a_servers_call_does_not_queue_behind_a_learn(store, tmp_path):
    def stall(actor):
        """Makes the actor's next scoring of a whole task wait, as thousands of gates would."""
        total_errors = FullScan.total_errors

        def slow(*arguments):
            FullScan.total_errors = total_errors
            (tmp_path / "started").touch()
            for _ in range(600):
                if not (tmp_path / "go").exists():
                    time.sleep(0.1)
            return total_errors(*arguments)

        FullScan.total_errors = slow

    learning, serving = GatePool(store.root, 1), GatePool(store.root, 1, serving=True)
    ray.get([actor.__ray_call__.remote(stall) for actor in learning.actors.values()])
    with ThreadPoolExecutor(1) as pool:
        totals = pool.submit(learning.total_errors, store.snapshot().version, class_means(store))
        eventually((tmp_path / "started").exists)
        assert (winners(serving, store), totals.done()) == (["shapes", "stripes", "digits"], False)
        (tmp_path / "go").touch()
    assert len(totals.result()) == 3


def test_each_version_of_the_code_has_actors_of_its_own(learned_copy, data, cluster, tmp_path):
    def actors_after_running(code):
        command = ["predict", data / "shapes/train/circle", "--address", cluster]
        run(
            *command,
            "--store",
            learned_copy,
            env=os.environ | {"PYTHONPATH": str(code)},
            check=True,
        )
        with connected(cluster):
            return {actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True)}

    for package in (orchestrator, workloads):
        shutil.copytree(package.__path__[0], tmp_path / "code" / package.__name__)
    first = actors_after_running(Path(orchestrator.__path__[0]).parent)
    assert not actors_after_running(tmp_path / "code") - first
    with (tmp_path / "code/orchestrator/gating/kinds/linear/gate.py").open("a") as file:
        file.write("CHANGED = True\n")
    assert len(actors_after_running(tmp_path / "code") - first) == 1


def test_close_routes_take_one_call_and_the_caller_reads_no_gate(
    learned_copy, cluster, monkeypatch
):
    learn_here(learned_copy, "twin", shapes(30, seed=3), agree, depth=0)
    contested = shapes(8, seed=4)
    expected = Ensemble.open(learned_copy).predict(contested, reject=False)
    assert {record["task"] for record in expected} == {"shapes", "twin"}

    with Ensemble.open(learned_copy, address=cluster, gate_actors=2).connect() as ensemble:
        read, waits, get_file, get = [], [], Store.get, ray.get
        monkeypatch.setattr(Store, "get", lambda s, name: read.append(name) or get_file(s, name))
        monkeypatch.setattr(ray, "get", lambda call, **o: waits.append(call) or get(call, **o))
        records = ensemble.predict(contested, reject=False)
        monkeypatch.undo()
    assert len(waits) == 1
    assert not {task.gate for task in Store(learned_copy).snapshot().tasks.values()} & set(read)
    for record, right in zip(records, expected, strict=True):
        assert record["task"] == right["task"]
        assert record["gate"] == pytest.approx(right["gate"], abs=1e-3)
