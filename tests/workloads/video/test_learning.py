import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from tests.support import json_lines, learn_here, run
from workloads.video.demo import render_scene, write_video
from workloads.video.network import KERNEL, SIZE, apply_filters
from workloads.video.training import prediction_loss, windows


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    root = tmp_path_factory.mktemp("scenes")
    for name in ("sea", "lava"):
        write_video(root / name / "train.mp4", render_scene(name, 60, seed=0))
        write_video(root / name / "test.mp4", render_scene(name, 12, seed=1))
    return {name: root / name for name in ("sea", "lava")}


@pytest.fixture(scope="module")
def ensemble(learn_ensemble, scenes):
    return learn_ensemble("video", scenes, steps=120)


def test_each_block_gets_its_own_filter():
    generator = torch.Generator().manual_seed(0)
    frame = torch.rand(2, 3, SIZE, SIZE, generator=generator)
    filters = torch.rand(2, KERNEL**2, SIZE // 2, SIZE // 2, generator=generator)
    patches = F.unfold(F.pad(frame, [4] * 4, "replicate"), KERNEL).view(2, 3, -1, SIZE, SIZE)
    plain = (patches * F.interpolate(filters, scale_factor=2)[:, None]).sum(2)
    torch.testing.assert_close(apply_filters(filters, frame), plain)


def test_the_loss_is_first_the_root_mean_square_and_then_l1():
    errors = torch.tensor([0.0, 0, 0, 2])
    losses = [float(prediction_loss(errors, torch.zeros(4), done)) for done in (0.4, 0.6)]
    assert losses == [1, 0.5]


def test_no_frame_that_validates_is_trained_on_and_no_window_spans_two_clips():
    folds = torch.tensor(2 * ([1] * 16 + [0] * 4))
    training, validation = windows([20, 20], folds)
    assert not {*training.flatten().tolist()} & {*validation[:, 3:].flatten().tolist()}
    assert all(len({*(span // 20).tolist()}) == 1 for span in [*training, *validation])


def test_the_experts_beat_copying_and_the_gates_choose_them(ensemble, scenes):
    metrics = ensemble.evaluate(scenes)
    assert metrics["routing_accuracy"] == 1
    assert max(task["l1_ratio"] for task in metrics["tasks"].values()) < 0.8
    assert [task["parent"] for task in ensemble.tasks()] == [None, "sea"]


def test_lwf_keeps_a_child_nearer_its_parent(learn_ensemble, scenes):
    def forgetting(transfer):
        ensemble = learn_ensemble("video", {"sea": scenes["sea"]}, steps=60)
        child = learn_here(
            ensemble.path, "lava", scenes["lava"], transfer=transfer, options={"steps": 60}
        )
        ensemble.remove("sea")
        return child.losses, ensemble.evaluate({"lava": scenes["sea"]})["l1"]

    (losses, with_lwf), (_, without) = map(forgetting, ["lwf", "finetune"])
    assert losses["distillation"] > 0
    assert with_lwf < without


def test_predict_writes_frames_and_a_strip(ensemble, scenes, tmp_path):
    options = ["--store", ensemble.path, "--json", "--pictures", tmp_path / "out"]
    [record] = json_lines(run("predict", scenes["lava"] / "test.mp4", *options))
    sizes = {name: Image.open(path).size for name, path in record["pictures"].items()}
    assert record["task"] == "lava"
    assert sizes == {f"frame-{n}": (64, 64) for n in (1, 2, 3)} | {"strip": (404, 64)}
    assert "not an empty folder" in run("predict", scenes["lava"], *options).stderr


def test_frames_in_memory_are_a_clip_and_too_few_fail_alone(ensemble):
    frames = list(render_scene("sea", 3, seed=2))
    whole, short = ensemble.predict(frames, frames[:2], reject=False)
    assert whole["task"] == "sea"
    assert "this has 2" in short["error"]


def test_the_report_shows_predicted_frames(ensemble, scenes, tmp_path):
    page = ensemble.report(scenes, output=tmp_path / "report.html").read_text("utf-8")
    assert page.count('alt="Above, six real frames') == 2
