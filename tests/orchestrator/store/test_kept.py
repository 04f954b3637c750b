"""Stores that earlier versions wrote. They are never made again: add one for each new format."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator import Ensemble, ExpertGateError
from orchestrator.store.records import FORMAT
from orchestrator.store.store import Store
from tests.support import contents, learn_here, stripes

KEPT = Path(__file__).with_name("kept")
FOLDERS = [KEPT / f"format-{number}" for number in range(1, FORMAT + 1)]
each_format = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)

SEALED = """
import json, os, sys

def refuse(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if event in ("socket.connect", "socket.getaddrinfo", "pickle.find_class") or (
        (writes or event == "os.mkdir") and str(arguments[0]).startswith(sys.argv[1])
    ):
        raise PermissionError(event)

sys.addaudithook(refuse)
from orchestrator import Ensemble
print(json.dumps(Ensemble.open(sys.argv[1]).predict(sys.argv[2])))
"""


def expected(folder):
    return json.loads((folder / "expected.json").read_text("utf-8"))


def assert_same_answers(records, recorded):
    for record, (name, known, task, label, confidence) in zip(records, recorded, strict=True):
        answer = record if record["known"] else record["nearest"]
        assert (Path(record["input"]).name, record["known"]) == (name, known)
        if known:
            assert (answer["task"], answer["label"]) == (task, label)
            assert answer["label_confidence"] == pytest.approx(confidence, abs=0.05)


@each_format
def test_it_opens_whole_and_gives_its_answers(folder):
    store, recorded = folder / "store", expected(folder)
    latest = Ensemble.open(store)
    assert latest.check()["faults"] == []
    for key, found in {"history": latest.history(), "tasks": latest.tasks()}.items():
        for entry, old in zip(found, recorded[key], strict=True):
            assert entry.items() >= old.items()
    for version, answers in recorded["answers"].items():
        assert_same_answers(
            Ensemble.open(store, at=int(version)).predict(folder / "inputs"), answers
        )


@each_format
def test_it_can_learn_more(folder, tmp_path):
    root = shutil.copytree(folder / "store", tmp_path / "store")
    assert learn_here(root, "more", stripes(5), parent="warm", depth=1).parent == "warm"
    assert Ensemble.open(root).check()["faults"] == []


def test_a_moved_store_needs_no_network_no_cache_no_pickle_and_no_write(tmp_path):
    root = shutil.copytree(FOLDERS[-1] / "store", tmp_path / "moved here")
    before, nowhere = contents(root), str(tmp_path / "nowhere")
    caches = dict.fromkeys(["HOME", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME"], nowhere)
    command = [sys.executable, "-c", SEALED, root, FOLDERS[-1] / "inputs"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | caches)
    assert result.returncode == 0, result.stderr
    *_, answers = expected(FOLDERS[-1])["answers"].values()
    assert_same_answers(json.loads(result.stdout), answers)
    assert contents(root) == before


@pytest.mark.parametrize(
    ("workload", "backbone", "message"),
    [("os:system", "test_vit", "No workload"), ("classification", "hf-hub:a/b", "no backbone")],
)
def test_a_store_cannot_name_code_to_run(tmp_path, workload, backbone, message):
    kept = Store(FOLDERS[-1] / "store")
    settings, weights = kept.manifest.settings | {"backbone": backbone}, kept.manifest.weights
    store = Store.create(tmp_path, workload, settings, kept.get(weights), kept.manifest.gates)
    store.commit(next(iter(kept.snapshot().tasks.values())))
    with pytest.raises(ExpertGateError, match=message):
        Ensemble.open(tmp_path).predict(FOLDERS[-1] / "inputs")
