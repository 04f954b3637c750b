import shutil

import pytest

from orchestrator import Ensemble, ExpertGateError
from orchestrator.store.store import Store
from tests.orchestrator.store.operations import add, held, prepared


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {"flipped": flip, "emptied": lambda p: p.write_bytes(b""), "missing": lambda p: p.unlink()}


def everything(root):
    store = Store(root)
    versions = range(store.snapshot().version.number + 1)
    return store.get(store.manifest.weights), [held(store, at) for at in versions]


@pytest.mark.parametrize("damage", DAMAGE)
def test_any_one_damaged_file_is_named_by_a_read_and_by_check(tmp_path, damage):
    root = prepared(tmp_path)
    paths = [*root.glob("log/*.json"), *root.glob("files/*")]
    assert len(paths) == 5 + 7
    for path in paths:
        sound = path.read_bytes()
        DAMAGE[damage](path)
        with pytest.raises(ExpertGateError, match=path.name):
            everything(root)
        if path.name != "00000000.json":
            [fault] = Ensemble(root).check()["faults"]
            assert (root / fault["file"], fault["current"]) == (path, fault["task"] != "x")
        path.write_bytes(sound)


def test_no_byte_of_an_entry_can_change_unnoticed(tmp_path):
    entry = prepared(tmp_path) / "log" / "00000004.json"
    sound = entry.read_bytes()
    for place in range(len(sound)):
        entry.write_bytes(sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :])
        with pytest.raises(ExpertGateError, match="is damaged"):
            Store(tmp_path).snapshot()


def test_entries_from_a_copy_that_went_its_own_way_are_refused(tmp_path):
    ours = prepared(tmp_path / "ours")
    theirs = shutil.copytree(ours, tmp_path / "theirs")
    add(Store(ours), "c")
    for name in "de":
        add(Store(theirs), name)
    shutil.copy(theirs / "log" / "00000006.json", ours / "log")
    with pytest.raises(ExpertGateError, match=r"00000006\.json is damaged"):
        Store(ours).snapshot()
