import pytest

from orchestrator import Ensemble, ExpertGateError
from orchestrator.store.check import check
from orchestrator.store.garbage import collect
from orchestrator.store.store import Store
from tests.orchestrator.store.operations import add, age, gc, held, prepared, put_task
from tests.support import contents, file_of


@pytest.fixture
def store(tmp_path):
    return Store(prepared(tmp_path))


def test_the_plan_is_shown_first_and_a_no_deletes_nothing(store):
    before, plans = contents(store.root), []
    assert not collect(store, 1, plans.append)["deleted"]
    [plan] = plans
    assert (plan["tasks"], plan["versions"], plan["bytes"]) == (["x"], [3], len("x" + "x gate"))
    assert contents(store.root) == before


def test_a_removed_task_leaves_no_file_and_its_versions_are_refused(store):
    follower, expert = Store(store.root), store.snapshot(3).task("x").expert
    gc(store)
    assert not {b"x", b"x gate"} & set(contents(store.root).values())
    assert (held(store, 2), gc(store)["files"]) == ({"a": "a", "b": "b"}, [])
    for refused in (lambda: store.rollback(3), lambda: Ensemble.open(store.root, at=3)):
        with pytest.raises(ExpertGateError, match="Version 3 was lost"):
            refused()
    with pytest.raises(ExpertGateError, match="`gc` has deleted"):
        follower.get(expert)


def test_a_learn_in_progress_keeps_its_files_and_its_checkpoint(store):
    task = put_task(store, "x")
    (store.root / "checkpoints").mkdir()
    (checkpoint := store.root / "checkpoints" / f"{64 * 'a'}.pt").touch()
    assert gc(store)["spared"] == 3
    store.commit(task)
    assert (held(store)["x"], checkpoint.exists()) == ("x", True)
    age(store.root)
    assert gc(store)["files"] == [f"checkpoints/{checkpoint.name}"]


def test_a_learn_that_stood_still_for_a_day_fails_and_spoils_nothing(store):
    task = put_task(store, "c")
    age(store.root)
    gc(store)
    with pytest.raises(ExpertGateError, match="Run it again"):
        store.commit(task)


def test_a_change_while_the_user_thinks_makes_a_new_plan(store):
    plans = []

    def confirm(plan):
        if not plans:
            Store(store.root).rollback(3)
            Store(store.root).remove("b")
        plans.append(plan["tasks"])
        return True

    collect(store, 1, confirm)
    assert (plans, held(store)) == ([["x"], ["b"]], {"a": "a", "x": "x"})


def test_nothing_goes_while_the_latest_version_is_damaged(store):
    file_of(store.root, store.snapshot().task("a")).write_text("rot")
    with pytest.raises(ExpertGateError, match="Nothing was deleted"):
        gc(store)
    store.remove("a")
    gc(store)
    assert check(store)["faults"] == []


def test_a_users_own_files_are_left(store):
    notes = [store.root / "README", store.root / "files" / "mine.safetensors"]
    for path in notes:
        path.touch()
    age(store.root)
    gc(store)
    assert all(path.exists() for path in notes)


def test_it_works_in_a_bucket(prefix):
    store = Store(prepared(prefix))
    task = put_task(store, "c")
    assert gc(store)["versions"] == [3]
    store.commit(task)
    assert list(add(store, "x").tasks) == list(held(Store(prefix))) == ["a", "b", "c", "x"]
    assert len(store.files.list("files")) == check(store)["files"] == 9
