import shutil

import pytest

from orchestrator import Ensemble, ExpertGateError
from orchestrator.store import log, log_snapshots
from orchestrator.store.disk import Disk
from orchestrator.store.store import Store
from tests.orchestrator.store.operations import add, create, gc, held, join


@pytest.fixture(autouse=True)
def frequent_snapshots(monkeypatch):
    for module in (log, log_snapshots):
        monkeypatch.setattr(module, "SIZES", (4, 8, 16))


def fill(root):
    """A log of 31 changes, of every kind, in two namespaces."""
    other = (store := create(root)).in_namespace("other")
    for name in "abcdefghijkl":
        add(store, name)
        add(other, name.upper())
    join(store, "m", "a")
    store.remove("b")
    store.rollback(13)
    other.remove("A")
    other.pin(13)
    gc(other)
    add(store, "n")
    return root


def state(root, **options):
    store = Store(root, **options)
    store.log.catch_up()
    return (
        store.log.head,
        store.log.deleted,
        [
            (
                own.history(),
                own.timeline.lost,
                own.timeline.pinned,
                held(own),
                own.snapshot().families,
            )
            for own in map(store.in_namespace, store.log.namespaces)
        ],
    )


def entries_read(root, monkeypatch):
    keys, read = [], Disk.read
    with monkeypatch.context() as patch:
        patch.setattr(Disk, "read", lambda self, key: keys.append(key) or read(self, key))
        Store(root).snapshot()
    return sorted({int(key[4:12]) for key in keys if key.startswith("log/")})


def test_only_the_entries_after_the_last_snapshot_are_read(tmp_path, monkeypatch):
    root = fill(tmp_path)
    assert entries_read(root, monkeypatch) == [0, *range(28, 33)]
    assert state(root) == state(root, use_snapshots=False)


def test_a_bucket_has_snapshots_too(prefix):
    assert Store(fill(prefix)).files.list("snapshots")
    assert state(prefix) == state(prefix, use_snapshots=False)


@pytest.mark.parametrize("content", [b"", b"not a snapshot", None])
def test_a_damaged_snapshot_is_ignored_and_written_again(tmp_path, monkeypatch, content):
    before = state(root := fill(tmp_path))
    [largest] = root.glob("snapshots/00000001-00000016-*")
    largest.unlink() if content is None else largest.write_bytes(content)
    assert state(root) == before
    add(Store(root), "o")
    assert entries_read(root, monkeypatch) == [0, *range(28, 34)]


def test_snapshots_of_entries_that_were_taken_out_are_not_believed(tmp_path):
    root = fill(tmp_path / "store")
    shutil.copytree(root / "snapshots", tmp_path / "old")
    for path in root.glob("log/*"):
        if int(path.stem) > 6:
            path.unlink()
    store = Store(root)
    assert list(held(store)) == list("abc")
    for number in range(30):
        add(store, str(number))
    shutil.copytree(tmp_path / "old", root / "snapshots", dirs_exist_ok=True)
    assert list(held(Store(root))) == [*"abc", *map(str, range(30))]


def test_check_reads_the_entries_that_a_snapshot_stands_for(tmp_path):
    (fill(tmp_path) / "log" / "00000002.json").write_text("{}")
    assert len(Ensemble.open(tmp_path).tasks()) == 14
    assert [fault["file"] for fault in Ensemble(tmp_path).check()["faults"]] == [
        "log/00000002.json"
    ]


def test_a_lost_last_entry_is_still_noticed(tmp_path):
    (fill(tmp_path) / "log" / "00000031.json").unlink()
    with pytest.raises(ExpertGateError, match=r"00000031\.json is missing"):
        Store(tmp_path).snapshot()


def test_tasks_can_be_searched_and_paged(tmp_path):
    def names(**options):
        return "".join(task["name"] for task in ensemble.tasks(**options))

    ensemble = Ensemble.open(fill(tmp_path), namespace="other")
    assert (names(offset=2, limit=3), names(offset=9), names(search="c")) == ("DEF", "KL", "C")


@pytest.mark.parametrize("typed", ["\u00c9COLE", "E\u0301COLE"])
def test_a_search_finds_an_accent_however_it_is_encoded(tmp_path, typed):
    store, spellings = create(tmp_path), ["\u00e9cole 1", "e\u0301cole 2"]
    for name in [*spellings, "ecole 3"]:
        add(store, name)
    assert [task["name"] for task in Ensemble.open(tmp_path).tasks(search=typed)] == spellings
