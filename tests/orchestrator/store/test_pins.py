"""A pin holds servers at a version, and keeps that version's files."""

import pytest

from orchestrator import ExpertGateError
from orchestrator.store.store import Store
from tests.orchestrator.store.operations import add, amend, gc, held, prepared


@pytest.fixture
def store(tmp_path):
    return Store(prepared(tmp_path))


def served(store):
    store.log.catch_up()
    return store.snapshot(store.timeline.served.number)


def test_a_pin_outlasts_changes_and_rollbacks_until_it_is_lifted(store):
    server = Store(store.root)
    store.pin(2)
    add(store, "c")
    store.rollback(1)
    assert served(server).version.number == 2
    store.unpin()
    assert (served(server).version.number, list(served(server).tasks)) == (8, ["a"])


def test_gc_spares_the_pinned_version_and_a_lost_one_cannot_be_pinned(store):
    amend(store, "a", "extend")
    store.pin(2)
    assert gc(store)["versions"] == [3]
    assert held(store, 2) == {"a": "a", "b": "b"}
    store.unpin()
    assert gc(store)["versions"] == [1, 2, 4]
    with pytest.raises(ExpertGateError, match="lost to `gc`"):
        store.pin(2)


def test_a_damaged_version_cannot_be_pinned(store):
    file = store.snapshot(3).task("x").expert
    (store.root / "files" / f"{file}.safetensors").unlink()
    with pytest.raises(ExpertGateError, match="is missing"):
        store.pin(3)


def test_a_changed_task_keeps_its_place(store):
    assert list(amend(store, "a", "extend").tasks) == ["a", "b"]
