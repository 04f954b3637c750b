"""Namespaces share one log, and each has versions of its own."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import Ensemble, ExpertGateError
from orchestrator.store.check import check
from orchestrator.store.garbage import collect
from orchestrator.store.store import Store
from tests.orchestrator.store.operations import add, age, create, gc, held, put_task, replace


@pytest.fixture
def stores(tmp_path):
    create(tmp_path)
    return Store(tmp_path, "acme"), Store(tmp_path, "zenith")


def apply(store, action, number):
    version = store.snapshot().version.number
    left = [n for n in range(version + 1) if n not in store.timeline.lost]
    match action:
        case "put":
            replace(store, "abc"[number % 3], f"{store.namespace} {version}")
        case "remove" if tasks := list(store.snapshot().tasks):
            store.remove(tasks[number % len(tasks)])
        case "rollback" | "pin":
            getattr(store, action)(left[number % len(left)])
        case "gc":
            collect(store, 1 + number % 2, lambda _: True, everywhere=False)


def state(store):
    history = [(change.action, change.base) for change in store.history()]
    timeline = store.timeline
    left = {n: held(store, n) for n in range(len(history) + 1) if n not in timeline.lost}
    return history, timeline.pinned, left


ACTIONS = st.sampled_from(["put", "put", "remove", "rollback", "pin", "gc"])


@given(st.lists(st.tuples(st.sampled_from(["default", "acme"]), ACTIONS, st.integers(0, 9))))
def test_each_namespace_ends_as_it_would_in_a_store_of_its_own(tmp_path_factory, steps):
    shared = create(tmp_path_factory.mktemp("shared"))
    alone = {
        name: create(tmp_path_factory.mktemp(name)).in_namespace(name)
        for name in ("default", "acme")
    }
    for name, *step in steps[:20]:
        apply(shared.in_namespace(name), *step)
        apply(alone[name], *step)
    for name, own in alone.items():
        assert state(Store(shared.root, name)) == state(own)


def test_a_commit_is_not_refused_for_another_namespaces_change(stores):
    acme, zenith = stores
    seen = acme.snapshot()
    add(zenith, "a")
    assert acme.commit_after(seen, put_task(acme, "a"), None, None).version.number == 1
    assert acme.commit_after(seen, put_task(acme, "b"), None, None) is None


def test_namespaces_that_race_for_the_log_all_land(stores):
    root = stores[0].root
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda n: add(Store(root, f"n{n % 3}"), f"t{n}"), range(12)))
    assert [(own["name"], own["tasks"], own["version"]) for own in sorted_namespaces(root)] == [
        ("default", 0, 0),
        *((f"n{n}", 4, 4) for n in range(3)),
    ]


def sorted_namespaces(root):
    return sorted(Ensemble.open(root).namespaces(), key=lambda own: own["name"])


def test_gc_collects_everywhere_unless_it_is_given_a_namespace(stores):
    for store in stores:
        add(store, "a")
        replace(store, "a", "new")
    acme, zenith = stores
    age(acme.root)
    own = Ensemble.open(acme.root, namespace="acme").gc(confirm=lambda _: True)
    assert (own["versions"], own["namespaces"], held(zenith, 1)) == ([1], {}, {"a": "a"})
    rest = gc(Store(acme.root))
    assert (rest["versions"], rest["namespaces"]) == (
        [],
        {"zenith": {"tasks": ["a"], "versions": [1]}},
    )
    assert held(acme) == held(zenith) == {"a": "new"}
    assert Ensemble.open(acme.root).history() == []


def test_gc_spares_a_file_that_another_namespace_commits_meanwhile(stores):
    acme, zenith = stores
    add(acme, "a")
    acme.remove("a")
    paused = [put_task(zenith, "slow")]
    age(acme.root)
    collect(acme, 1, lambda _: not paused or zenith.commit(paused.pop()))
    assert held(zenith) == {"slow": "slow"}


def test_check_names_the_namespace_of_a_damaged_file(stores):
    acme, _ = stores
    (acme.root / "files" / f"{add(acme, 'a').task('a').gate}.safetensors").unlink()
    [fault] = check(Store(acme.root))["faults"]
    assert (fault["namespace"], fault["task"], fault["current"]) == ("acme", "a", True)


@pytest.mark.parametrize("name", ["", "../up", "a/b", "a b", "é", "-x", "x\n", 64 * "x"])
def test_a_name_that_is_unfit_is_refused(stores, name):
    with pytest.raises(ExpertGateError, match="cannot name a namespace"):
        Ensemble.open(stores[0].root, namespace=name)
