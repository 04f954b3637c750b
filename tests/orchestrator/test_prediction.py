import random

import pytest
import torch
from PIL import Image

from orchestrator import Ensemble, ExpertGateError
from tests.support import encoded, glyphs, shapes, stripes
from workloads.classification.backbone import Backbone


@pytest.fixture(scope="module")
def ensemble(learned):
    return Ensemble.open(learned)


@pytest.fixture(scope="module")
def mixed():
    tasks = {"shapes": shapes(3, 7), "stripes": stripes(2, 7), "digits": glyphs("017", 2, 7)}
    items = [(image, task, label) for task, pairs in tasks.items() for image, label in pairs]
    random.Random(0).shuffle(items)
    return items


def test_an_image_gets_the_same_answer_alone_and_in_a_mixed_batch(ensemble, mixed):
    together = ensemble.predict([image for image, *_ in mixed], reject=False)
    for (image, task, _), batched in zip(mixed, together, strict=True):
        [alone] = ensemble.predict(image, reject=False)
        assert (alone["task"], alone["label"]) == (task, batched["label"])
        assert batched["task"] == task
        assert alone["confidence"] == pytest.approx(batched["confidence"], abs=0.03)


def test_a_batch_passes_through_the_backbone_once(ensemble, mixed, monkeypatch):
    passes, run = [], Backbone.run
    monkeypatch.setattr(Backbone, "run", lambda self, x: passes.append(len(x)) or run(self, x))
    ensemble.predict([image for image, *_ in mixed])
    assert passes == [len(mixed)]


def test_a_strange_image_is_unknown_unless_told_otherwise(ensemble):
    noise = torch.randint(256, (48, 48, 3), generator=torch.Generator().manual_seed(0))
    image = Image.fromarray(noise.byte().numpy())
    [unknown], [forced] = ensemble.predict(image), ensemble.predict(image, reject=False)
    assert (unknown["known"], unknown["task"], unknown["label"]) == (False, None, None)
    assert forced["known"]
    assert unknown["nearest"].items() < forced.items()


def test_naming_the_task_skips_the_gates(ensemble):
    [answer] = ensemble.predict(shapes(1)[0][0], task="digits")
    assert answer["task"] == "digits"
    assert answer["label"] in "017"


def test_a_bad_input_fails_alone_and_keeps_its_place(ensemble, tmp_path):
    good = encoded(shapes(1)[0][0])
    records = ensemble.predict(good, good[:200], tmp_path / "absent.png", good)
    assert [record.get("task") for record in records] == ["shapes", None, None, "shapes"]
    assert "truncated" in records[1]["error"]
    assert "does not exist" in records[2]["error"]


def test_an_old_version_knows_only_its_own_tasks(learned):
    old = Ensemble.open(learned, at=1)
    assert old.predict(stripes(1), reject=False)[0]["gate"] == {"shapes": 1}
    with pytest.raises(ExpertGateError, match="no task named 'digits'"):
        old.predict(stripes(1), task="digits")


def test_metrics_count_task_and_label_and_average_over_tasks(ensemble):
    (triangle, _), (circle, _) = shapes(1)
    stray = stripes(1)[0][0]
    [guess] = ensemble.predict(stray, task="shapes")
    pairs = [(triangle, "triangle"), (circle, "circle"), (circle, "triangle")]
    metrics = ensemble.evaluate(
        {"shapes": [*pairs, (stray, guess["label"])], "stripes": stripes(1)}
    )
    assert metrics["tasks"]["shapes"] == {
        "accuracy": 0.5,
        "oracle_accuracy": 0.75,
        "answered_accuracy": 0.5,
        "routing_accuracy": 0.75,
        "rejected": 0,
    }
    assert metrics["accuracy"] == 0.75


def test_a_rejected_input_counts_for_accuracy_but_not_as_answered(ensemble):
    image = Image.new("RGB", (48, 48), "red")
    nearest = ensemble.predict(image)[0]["nearest"]
    metrics = ensemble.evaluate({nearest["task"]: [(image, nearest["label"])]})
    assert (metrics["accuracy"], metrics["answered_accuracy"], metrics["rejected"]) == (1, 0, 1)


def test_evaluation_names_a_class_that_was_never_learned(ensemble):
    with pytest.raises(ExpertGateError, match=r"Task 'digits'.*class '9'"):
        ensemble.evaluate({"digits": glyphs("9", 1)})
