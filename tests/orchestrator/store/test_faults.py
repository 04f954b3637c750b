"""A fault at every write of every operation leaves the old version or the new one."""

import multiprocessing
import shutil
import signal
from contextlib import suppress
from itertools import count

import pytest

from orchestrator import ExpertGateError
from orchestrator.store.check import check
from orchestrator.store.store import Store
from tests.orchestrator.store.operations import (
    OPERATIONS,
    add,
    age,
    be_killed,
    breaking_in,
    create,
    fill_the_disk,
    gc,
    held,
    prepared,
)

BEFORE = {"a": "a", "b": "b"}
AFTER = {
    "learn": BEFORE | {"c": "c"},
    "join": BEFORE | {"c": "c"},
    "replace": {"a": "new", "b": "b"},
    "extend": {"a": "a extend", "b": "b"},
    "drop": {"a": "a drop", "b": "b"},
    "pin": BEFORE,
    "remove": {"b": "b"},
    "rollback": BEFORE | {"x": "x"},
    "gc": BEFORE,
}


@pytest.fixture
def copies(tmp_path):
    original = prepared(tmp_path / "original")
    return (shutil.copytree(original, tmp_path / str(number)) for number in count())


def killed(operation, root, number):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([be_killed.__module__, "pytest"])
    process = context.Process(target=be_killed, args=(operation, root, number))
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def out_of_room(operation, root, number):
    # An OSError comes only from a deletion, and the command line words it.
    with suppress(ExpertGateError, OSError), breaking_in(number, fill_the_disk) as calls:
        OPERATIONS[operation](root)
    return len(calls) > number


@pytest.mark.parametrize("fault", [killed, out_of_room])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_change_that_is_cut_short_is_all_or_nothing(operation, fault, copies):
    versions = []
    for number, root in enumerate(copies):
        struck = fault(operation, root, number)
        store = Store(root)
        versions.append(store.snapshot().version.number)
        assert held(store) == {4: BEFORE, 5: AFTER[operation]}[versions[-1]]
        assert check(store)["faults"] == []

        latest = add(store, "later")
        age(root)
        gc(store)
        needed = latest.owners.keys() | store.snapshot(store.timeline.served.number).owners.keys()
        assert len(list(root.glob("files/*"))) == 1 + len(needed)
        assert not list(root.rglob("*.draft"))
        if not struck:
            break
    assert versions == sorted(versions)
    assert min(versions.count(4), versions.count(5)) > 3


def test_a_creation_that_is_killed_leaves_a_store_or_room_for_one(tmp_path):
    made = []
    while killed("create", root := tmp_path / str(len(made)), len(made)):
        made.append(Store.exists(root))
        store = Store(root) if made[-1] else create(root)
        assert store.get(store.manifest.weights) == b"backbone"
    assert set(made) == {False, True}


def succeeds(operation, root):
    try:
        OPERATIONS[operation](root)
    except ExpertGateError:
        return False
    return True


@pytest.mark.parametrize("first", OPERATIONS)
@pytest.mark.parametrize("second", OPERATIONS)
def test_two_writers_at_once_are_as_one_after_the_other(first, second, copies):
    def outcome(*operations):
        root = next(copies)
        for operation in operations:
            OPERATIONS[operation](root)
        return held(Store(root))

    def allowed(*operations):
        with suppress(ExpertGateError):
            yield outcome(*operations)
        with suppress(ExpertGateError):
            yield outcome(*reversed(operations))

    expected = {}
    for number in count():
        root, done = next(copies), []

        def other(root=root, done=done):
            done += [second] * succeeds(second, root)

        with breaking_in(number, other) as calls:
            landed = succeeds(first, root)
        if len(calls) <= number:
            break
        winners = (*done, *[first] * landed)
        assert winners, "they cannot both lose"
        if winners not in expected:
            expected[winners] = list(allowed(*winners))
        assert held(Store(root)) in expected[winners]
        assert check(Store(root))["faults"] == []
    assert number > 8
