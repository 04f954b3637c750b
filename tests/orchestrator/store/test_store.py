import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator import ExpertGateError
from orchestrator.store.disk import Disk
from orchestrator.store.log import Log
from orchestrator.store.records import FORMAT, Change
from orchestrator.store.store import Store
from tests.orchestrator.store.operations import add, create
from tests.support import file_of
from workloads.settings import GateSettings


@pytest.fixture
def store(tmp_path):
    return create(tmp_path / "store")


def test_every_version_stays_readable(store):
    add(store, "a")
    add(store, "b")
    again = Store(store.root)
    assert [list(again.snapshot(at).tasks) for at in (1, 0, None)] == [["a"], [], ["a", "b"]]
    assert again.get(again.snapshot().task("b").expert) == b"b"
    with pytest.raises(ExpertGateError, match="from 0 to 2"):
        again.snapshot(3)


def test_an_open_store_sees_another_writers_commit(store):
    add(Store(store.root), "a")
    assert list(store.snapshot().tasks) == ["a"]


def test_writers_at_once_all_land(store):
    names = [f"task {number}" for number in range(12)]
    with ThreadPoolExecutor(6) as pool:
        versions = pool.map(lambda name: add(Store(store.root), name).version.number, names)
    assert sorted(versions) == list(range(1, 13))
    assert set(store.snapshot().tasks) == set(names)


def test_the_second_writer_of_a_name_is_refused(store):
    late = Store(store.root)
    add(store, "a")
    with pytest.raises(ExpertGateError, match="already has a task named 'a'"):
        add(late, "a")


def test_a_file_is_never_overwritten(tmp_path):
    disk = Disk(tmp_path)
    assert disk.create("log/1", b"first")
    assert not disk.create("log/1", b"second")
    assert disk.read("log/1") == b"first"
    assert disk.list("log") == ["1"]


def test_copies_that_diverge_have_different_versions(store, tmp_path):
    copy = Store(shutil.copytree(store.root, tmp_path / "copy"))
    assert copy.snapshot().version == store.snapshot().version
    assert add(copy, "a").version != add(store, "b").version


def test_a_newer_format_is_refused(store):
    (store.root / "log" / "00000000.json").write_text(json.dumps({"format": FORMAT + 1}))
    with pytest.raises(ExpertGateError, match="Upgrade"):
        Store(store.root)


def test_a_store_is_not_made_over_another_or_among_other_files(store, tmp_path):
    with pytest.raises(ExpertGateError, match="already a store"):
        create(store.root)
    with pytest.raises(ExpertGateError, match="is not a store"):
        create(tmp_path)


def test_a_rollback_restores_the_tasks_in_their_order_and_can_be_undone(store):
    for name in "abc":
        add(store, name)
    store.remove("a")
    store.rollback(3)
    add(store, "d")
    store.rollback(4)
    store.rollback(0)
    again = Store(store.root)
    versions = ["".join(again.snapshot(at).tasks) for at in range(3, 9)]
    assert versions == ["abc", "bc", "abc", "abcd", "bc", ""]


def test_a_change_that_names_nothing_in_the_store_is_refused(store):
    with pytest.raises(ExpertGateError, match="no task named 'a'"):
        store.remove("a")
    with pytest.raises(ExpertGateError, match="no version 1"):
        store.rollback(1)
    assert store.history() == []


def test_only_the_task_that_was_seen_is_replaced(store):
    seen = add(store, "a").task("a")
    first, second = (seen.model_copy(update={"reason": why}) for why in ("first", "second"))
    assert store.commit(first, replacing=seen).task("a") == first
    with pytest.raises(ExpertGateError, match="in the meantime"):
        store.commit(second, replacing=seen)


def test_an_entry_that_rests_on_itself_is_refused(store):
    store.log.append(store.log.head, Change(action="rollback", base=1))
    with pytest.raises(ExpertGateError, match="is damaged"):
        Store(store.root).snapshot()


def test_a_rollback_does_not_bring_back_a_damaged_task(learned_copy):
    store = Store(learned_copy)
    file_of(learned_copy, store.snapshot().task("shapes")).write_bytes(b"spoiled")
    store.remove("shapes")
    with pytest.raises(ExpertGateError, match="checksum"):
        store.rollback(3)
    assert list(store.snapshot().tasks) == ["stripes", "digits"]


def test_no_store_is_made_over_one_that_has_lost_its_log(learned_copy):
    shutil.rmtree(learned_copy / "log")
    with pytest.raises(ExpertGateError, match="lost its log"):
        Store.check_vacant(learned_copy)


def test_the_loser_of_a_race_to_create_a_store_leaves_no_file(tmp_path, monkeypatch):
    def late(files, manifest):
        monkeypatch.undo()
        Store.create(tmp_path, "winner", {}, b"weights", GateSettings())
        return Log.begin(files, manifest)

    monkeypatch.setattr(Log, "begin", late)
    with pytest.raises(ExpertGateError, match="already a store"):
        Store.create(tmp_path, "loser", {}, b"weights", GateSettings())
    store = Store(tmp_path)
    assert [path.stem for path in tmp_path.glob("files/*")] == [store.manifest.weights]
