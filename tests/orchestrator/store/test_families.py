import json

import pytest

from orchestrator import ExpertGateError
from tests.orchestrator.store.operations import add, create, gc, held, join, put_task, replace


@pytest.fixture
def store(tmp_path):
    """Version 2 has the family of a and b, and version 3 has c in it too."""
    add(store := create(tmp_path), "a")
    join(store, "b", "a")
    join(store, "c", "a", "b")
    return store


def families(store, at=None):
    return [(f.members, store.get(f.file)) for f in store.snapshot(at).families.values()]


def test_each_version_has_its_own_family(store):
    assert [families(store, at) for at in (3, 1, 2)] == [
        [(("a", "b", "c"), b"abc")],
        [],
        [(("a", "b"), b"ab")],
    ]


def test_a_member_that_is_removed_or_replaced_leaves_and_the_last_dissolves_it(store):
    store.remove("a")
    replace(store, "b", "new")
    assert families(store) == [(("c",), b"abc")]
    store.remove("c")
    assert families(store) == []
    store.rollback(3)
    assert families(store) == [(("a", "b", "c"), b"abc")]


def test_nothing_is_committed_onto_a_version_that_was_not_seen(store):
    assert store.commit_after(store.snapshot(2), put_task(store, "d"), None, None) is None
    assert store.snapshot().version.number == 3


def test_gc_deletes_a_familys_old_files_and_loses_only_the_versions_that_had_them(store):
    outcome = gc(store)
    assert (len(outcome["files"]), outcome["versions"], outcome["tasks"]) == (1, [2], [])
    assert (held(store, 1), len(held(store))) == ({"a": "a"}, 3)
    with pytest.raises(ExpertGateError, match="lost to `gc`"):
        store.rollback(2)


def test_every_change_names_its_format_so_that_an_older_release_refuses_it(store):
    assert {
        json.loads(entry.read_bytes())["format"] for entry in store.root.glob("log/*.json")
    } == {2}
