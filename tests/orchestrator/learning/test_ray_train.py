import errno
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import timm
import torch

from orchestrator import Ensemble, ExpertGateError
from orchestrator.data.scratch import cache_root
from tests.support import agree, encoded, glyphs, json_lines, run, shapes, stripes, write_folders

pytestmark = [pytest.mark.ray, pytest.mark.system]


def test_a_new_process_searches_and_learns_by_lwf_and_another_predicts(
    learned_copy, cluster, tmp_path
):
    folder = write_folders(tmp_path / "again", glyphs("017", seed=5))
    shared = ["--store", learned_copy, "--json"]
    result = run(
        "learn",
        folder,
        "--depth",
        2,
        "--transfer",
        "lwf",
        "--yes",
        "--tune",
        3,
        "--address",
        cluster,
        *shared,
    )
    [task] = json_lines(result)
    assert (task["name"], task["parent"], task["transfer"]) == ("again", "digits", "lwf")
    assert task["losses"]["distillation"] > 0
    assert "The best of 3 plans" in task["reason"]
    assert "Warning: again is likely to take" in result.stderr.splitlines()[-1]
    assert "again: LwF on 2 blocks" in result.stderr
    ours = ("again:", "joining", "loading", "Warning: again")
    assert [line for line in result.stderr.splitlines() if not line.startswith(ours)] == []

    [answer] = json_lines(run("predict", folder / "1" / "20.png", "--no-reject", *shared))
    assert answer["label"] == "1"


def test_learning_finishes_while_gates_and_serve_are_up(learned_copy, cluster):
    ensemble = Ensemble.open(learned_copy, address=cluster)
    handler = signal.getsignal(signal.SIGINT)
    with ensemble.serve(port=0) as url:
        [task] = ensemble.learn({"letters": glyphs("KW")}, depth=0)
        with pytest.raises(ExpertGateError, match="Task 'child': The parent is only a head"):
            ensemble.learn({"child": stripes(seed=5)}, transfer="lwf", confirm=agree)
        answer = requests.post(f"{url}/predict", encoded(shapes(1)[0][0]), timeout=60).json()
    assert task["classes"] == ["K", "W"]
    assert (answer["task"], answer["label"]) == ("shapes", "triangle")
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize("checkpoints_too", [False, True])
def test_after_a_failed_commit_the_same_command_does_not_train_again(
    blank, cluster, monkeypatch, checkpoints_too
):
    def full(*_):
        if checkpoints_too:
            shutil.rmtree(blank / "checkpoints")
            (blank / "checkpoints").touch()  # so that nothing can be written below it
        raise OSError(errno.ENOSPC, "No space left on device")

    steps, data = [], {"shapes": shapes(6)}
    with monkeypatch.context() as patch:
        patch.setattr("orchestrator.store.disk._create", full)
        with pytest.raises(ExpertGateError, match="cannot be written"):
            Ensemble.open(blank, address=cluster).learn(data, depth=1)

    Ensemble.open(blank, address=cluster, progress=steps.append).learn(data, depth=1)
    assert not any("Ray Train" in step.activity for step in steps)
    assert Ensemble.open(blank).predict(shapes(1), reject=False)[0]["label"] == "triangle"
    assert not [*blank.rglob("*.pt"), *cache_root().rglob("*.pt")]


@pytest.mark.skipif(os.cpu_count() < 2, reason="two workers need two CPUs")
def test_two_workers_tune_a_backbone_that_has_unused_layers(cluster, tmp_path):
    name, weights = "eva02_tiny_patch14_224", tmp_path / "weights.pt"
    torch.manual_seed(0)
    torch.save(timm.create_model(name, img_size=28).state_dict(), weights)
    ensemble = Ensemble.create(
        tmp_path / "store", backbone=name, image_size=28, weights=weights, address=cluster
    )
    [task] = ensemble.learn({"shapes": shapes(12)}, depth=1, workers=2)
    assert (task["depth"], task["losses"]["task"] > 0) == (1, True)


@pytest.mark.skipif(os.cpu_count() < 2, reason="two jobs need two CPUs")
def test_look_alike_tasks_learned_at_once_land_in_one_family_and_are_served(
    blank, cluster, tmp_path
):
    tasks = {"a": "O8E", "b": "QBF"}
    folders = [write_folders(tmp_path / name, glyphs(own, 8)) for name, own in tasks.items()]
    options = ["--depth", 1, "--yes", "--json", "--address", cluster, "--store", blank]
    with ThreadPoolExecutor(2) as pool:
        learned = pool.map(lambda folder: json_lines(run("learn", folder, *options)), folders)
        assert {task["family"] for [task] in learned} == {None, 2}

    ensemble, inputs = Ensemble.open(blank, address=cluster), glyphs("OQ8B", 3, seed=1)
    expected = ensemble.predict(inputs, reject=False)
    with ensemble.serve(port=0) as url:
        assert [task["family"] for task in requests.get(f"{url}/tasks", timeout=60).json()] == [
            2,
            2,
        ]
        for (image, _), record in zip(inputs, expected, strict=True):
            answer = requests.post(f"{url}/predict?reject=false", encoded(image), timeout=60).json()
            assert answer["gate"] == pytest.approx(record["gate"], abs=0.05)
