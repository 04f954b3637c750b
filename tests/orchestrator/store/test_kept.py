"""Stores that earlier versions wrote. They are never made again: add one at each release."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image, ImageEnhance

from orchestrator import Ensemble, ExpertGateError
from orchestrator.store.store import Store
from tests.support import agree, contents, learn_here, stripes

KEPT = Path(__file__).with_name("kept")
FOLDERS = sorted(KEPT.glob("format-*"))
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
@pytest.mark.parametrize("transfer", ["finetune", "lwf"])
def test_it_can_learn_more_and_keeps_its_files_and_answers(folder, tmp_path, transfer):
    root = shutil.copytree(folder / "store", tmp_path / "store")
    before, options = contents(root), {"parent": "warm", "depth": 1, "transfer": transfer}
    task = learn_here(root, "more", stripes(5), **options)
    assert (task.parent, task.transfer) == ("warm", transfer)
    assert before.items() < contents(root).items()
    ensemble, (*_, answers) = Ensemble.open(root), expected(folder)["answers"].values()
    assert ensemble.check()["faults"] == []
    old = [task["name"] for task in expected(folder)["tasks"]]
    assert_same_answers(ensemble.predict(folder / "inputs", task=old), answers)
    assert {record["task"] for record in ensemble.predict(stripes(2), reject=False)} == {"more"}


@each_format
def test_its_tasks_can_join_the_family_of_a_new_one(folder, tmp_path):
    root = shutil.copytree(folder / "store", tmp_path / "store")
    *_, answers = expected(folder)["answers"].values()
    own = [(Image.open(folder / "inputs" / a[0]), a[3]) for a in answers if a[2] == "warm"]
    twins = [(ImageEnhance.Brightness(i).enhance(1 - n / 50), y) for i, y in own for n in range(9)]
    learn_here(root, "twin", twins, agree)
    ensemble = Ensemble.open(root)
    families = {task["name"]: task["family"] for task in ensemble.tasks()}
    assert families["warm"] == families["twin"] == ensemble.version
    records = ensemble.predict(own, reject=False)
    assert [record["label"] for record in records] == [label for _, label in own]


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
