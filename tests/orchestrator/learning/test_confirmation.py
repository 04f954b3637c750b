"""`learn` asks before an old task loses inputs or samples."""

import pytest

from orchestrator import Ensemble, ExpertGateError
from tests.support import agree, contents, glyphs, learn_here, shapes, stripes

DIGITS = "0123456789"


def real_loss(root, task, pairs):
    return 1 - Ensemble.open(root).evaluate({task: pairs})["routing_accuracy"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (("0147", 30), ("0147", 30)),
        (("0147", 12), ("0147", 48)),
        (("0147", 30), ("47KWMX", 30)),
        (("OBS", 8), (DIGITS, 30)),
        (("0147", 30), ("KWMX", 30)),
    ],
    ids=["twins", "uneven twins", "two classes shared", "small beside large", "siblings"],
)
def test_the_estimate_is_near_the_real_loss(blank, old, new):
    learn_here(blank, "old", glyphs(*old), depth=0)
    estimate = learn_here(blank, "new", glyphs(*new, seed=1), agree, depth=0).takes_from
    real = real_loss(blank, "old", glyphs(old[0], 100, seed=2))
    assert estimate.get("old", 0) == pytest.approx(real, abs=0.12)


@pytest.mark.parametrize("seed", [0, 3], ids=["the same images", "other images"])
def test_a_twin_is_asked_about_and_a_no_changes_nothing(learned_copy, seed):
    before, asked = contents(learned_copy), []
    with pytest.raises(ExpertGateError, match="Nothing was changed"):
        learn_here(learned_copy, "twin", shapes(30, seed), asked.append, depth=0)
    [question] = asked
    assert "% of the inputs of 'shapes'" in question
    assert contents(learned_copy) == before


def test_a_twin_is_asked_about_under_the_paper_preset(tmp_path):
    options = {"backbone": "resnet18.a1_in1k", "image_size": 48, "preset": "paper"}
    root = Ensemble.create(tmp_path / "store", **options).path
    learn_here(root, "shapes", shapes(20), depth=0)
    learn_here(root, "stripes", stripes(20), depth=0)
    with pytest.raises(ExpertGateError, match="inputs of 'shapes', and"):
        learn_here(root, "twin", shapes(30, seed=1), depth=0)
    [answer] = Ensemble.open(root).predict(stripes(1, seed=1)[0][0])
    assert answer["confidence"] == pytest.approx(answer["label_confidence"], abs=0.02)


def test_a_twin_that_lands_during_training_is_asked_about(blank):
    def meanwhile(step):
        if "fine-tuning" in step.activity and not Ensemble.open(blank).tasks():
            learn_here(blank, "quick", shapes(20, seed=1), depth=0)

    with pytest.raises(ExpertGateError, match="inputs of 'quick'"):
        learn_here(blank, "slow", shapes(20), progress=meanwhile, depth=1)


def test_a_replacement_by_under_half_the_samples_is_asked_about(learned_copy):
    ensemble, asked = Ensemble.open(learned_copy), []
    with pytest.raises(ExpertGateError, match="`confirm=") as refusal:
        ensemble.learn({"shapes": shapes(14)}, replace=True, confirm=asked.append)
    assert refusal.value.code == "confirmation_required"
    assert "forget its 60 samples, and learn from only 28" in asked[0]
    assert ensemble.version == 3


def test_a_score_on_few_samples_comes_with_its_interval(blank):
    task = learn_here(blank, "few", shapes(10), depth=0).describe()
    assert (task["validation_accuracy"], task["validation_samples"]) == (1, 4)
    assert task["validation_interval"] == pytest.approx([0.51, 1], abs=0.005)
    assert "100.0% (95% interval 51% to 100%)" in task["reason"]
