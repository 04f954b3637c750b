import pytest
import torch

from orchestrator import Ensemble
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_expert
from tests.support import agree, glyphs, learn_here, stripes, write_folders
from workloads.classification.augmentations import random_crops
from workloads.classifier import backbone, tuning
from workloads.classifier.tuning import distillation_loss


def test_distillation_is_the_divergence_of_outputs_softened_at_two():
    student, teacher = torch.tensor([[0.0, 0.0]]), 2 * torch.tensor([[0.8, 0.2]]).log()
    expected = 0.8 * torch.tensor(0.8 / 0.5).log() + 0.2 * torch.tensor(0.2 / 0.5).log()
    assert distillation_loss(student, teacher) == pytest.approx(expected)
    assert distillation_loss(teacher, teacher) == pytest.approx(0, abs=1e-7)


def test_crops_vary_but_never_mirror():
    ramp = torch.arange(16.0).expand(50, 3, 16, 16)
    crops = random_crops(ramp, torch.Generator().manual_seed(0))
    assert (crops.diff(dim=3) >= 0).all()
    assert crops[:, 0, 0, 0].std() > 0.3


def test_a_child_starts_from_its_parents_adapter(learned_copy):
    data = glyphs("23", 6)
    child = learn_here(learned_copy, "child", data, parent="digits", depth=2)
    orphan = learn_here(learned_copy, "orphan", stripes(4), agree, depth=2)
    store = Store(learned_copy)
    parent, child, orphan = (
        load_expert(store, task).weights["adapter.8.0.conv1.up"].float()
        for task in (store.snapshot().task("digits"), child, orphan)
    )
    assert 0 < torch.dist(child, parent) < torch.dist(orphan, parent) / 2


def test_an_easy_task_gets_only_a_head(blank):
    task = learn_here(blank, "stripes", stripes())
    assert (task.transfer, task.details["depth"]) == ("head", 0)


def test_an_adapter_that_does_harm_is_dropped(blank, monkeypatch):
    """A fifth of the labels are wrong, and the adapter's features are replaced by noise."""
    monkeypatch.setattr("workloads.classifier.training.BRANCH_WEIGHTS", [1.0])
    generator, real = torch.Generator().manual_seed(0), backbone.Backbone.features

    def features(self, inputs, adapter=None):
        return real(self, inputs).normal_(generator=generator) if adapter else real(self, inputs)

    monkeypatch.setattr(backbone.Backbone, "features", features)
    pairs = [
        (image, label if n % 5 else "10"[int(label)])
        for n, (image, label) in enumerate(glyphs("01", 60))
    ]
    task = learn_here(blank, "noisy", pairs)
    assert (task.transfer, task.details["depth"]) == ("head", 0)
    assert "validates worse" in task.reason
    assert load_expert(Store(blank), task).weights.keys() == {
        "head.weight",
        "head.bias",
        "head_scale",
        "says",
        "sure",
    }


def test_a_saved_expert_is_the_blend_that_was_validated(blank, tmp_path):
    """With validation data set aside, nothing is fitted again after it is validated."""
    write_folders(tmp_path / "task" / "train", glyphs("0689BS", 5))
    write_folders(tmp_path / "task" / "val", held_out := glyphs("0689BS", 15, seed=1))
    task = learn_here(blank, "task", tmp_path / "task", depth=3)
    metrics = Ensemble.open(blank).evaluate({"task": held_out})
    assert metrics["accuracy"] == pytest.approx(task.details["validation_accuracy"], abs=0.012)
    assert 0.4 < metrics["accuracy"] < 1


def test_a_rare_class_is_not_drowned_by_a_common_one(blank):
    learn_here(blank, "uneven", glyphs("8", 200) + glyphs("B", 10), depth=0)
    assert Ensemble.open(blank).evaluate({"uneven": glyphs("B", 40, seed=1)})["accuracy"] > 0.6


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_experts_train_and_answer_in_either_precision(learned_copy, monkeypatch, device, dtype):
    monkeypatch.setattr(backbone, "best_device", lambda: torch.device(device))
    monkeypatch.setattr(backbone, "best_dtype", lambda device: dtype)
    learn_here(learned_copy, "new", glyphs("I8", 8), parent="digits", transfer="lwf", depth=3)
    metrics = Ensemble.open(learned_copy).evaluate({"new": glyphs("I8", 10, seed=1)})
    assert metrics["oracle_accuracy"] >= 0.9


def test_a_batch_that_is_split_among_cores_trains_as_a_whole_one_does(blank, monkeypatch):
    losses = []
    for cores in (1, 3):
        monkeypatch.setattr(tuning, "cores_for", lambda *_, cores=cores: cores)
        task = learn_here(blank, "digits", glyphs("B8", 10), agree, depth=1, replace=True)
        losses.append(task.losses["task"])
    assert losses[0] == pytest.approx(losses[1], rel=0.02)
