"""Metrics for each class, and the comparison of two versions."""

import pytest

from orchestrator import Ensemble, ExpertGateError
from tests.support import agree, extend_here, glyphs, learn_here, shapes, stripes

TEST = shapes(10, seed=1)


@pytest.fixture
def ensemble(learned_copy):
    return Ensemble.open(learned_copy)


def test_each_class_has_precision_recall_and_f1(ensemble):
    mislabelled = [(image, "circle") for image, _ in TEST[:5]] + TEST[5:]
    metrics = ensemble.evaluate({"shapes": mislabelled, "stripes": stripes(1)})
    assert metrics["samples"] == 23
    assert metrics["tasks"]["shapes"]["classes"] == {
        "circle": {"precision": 1, "recall": 10 / 15, "f1": 0.8, "support": 15},
        "triangle": {"precision": 0.5, "recall": 1, "f1": 10 / 15, "support": 5},
    }


def test_a_drop_fails_and_is_shown_class_by_class(ensemble, tmp_path):
    circles = [(image, "ring") for image, label in shapes(60, seed=3) if label == "circle"]
    extend_here(ensemble.path, "shapes", circles, agree)
    tests = {"shapes": TEST + circles[:30], "stripes": stripes(2, seed=1)}
    against = ensemble.evaluate(tests, against=3, max_drop=0.05)["against"]
    assert (against["version"], against["failed"]) == (3, ["shapes"])
    own = against["tasks"]["shapes"]
    assert (own["before"]["samples"], own["after"]["samples"]) == (20, 50)
    assert own["classes"].keys() == {"circle", "triangle"}
    assert own["classes"]["circle"]["drop"] == pytest.approx(2 * own["drop"])
    assert ensemble.evaluate(tests, against=3, max_drop=own["drop"])["against"]["failed"] == []
    page = ensemble.report(tests, against=3, output=tmp_path / "report.html").read_text("utf-8")
    assert f'"worse">{-own["drop"]:+.3f}<' in page
    assert "circle → <b>ring</b>" in page


def test_a_new_task_that_takes_inputs_is_a_drop_though_the_label_is_right(ensemble):
    learn_here(ensemble.path, "twin", shapes(30, seed=3), agree, depth=0)
    metrics = ensemble.evaluate({"shapes": TEST, "twin": TEST}, against=3, max_drop=0.1)
    assert (list(metrics["against"]["tasks"]), metrics["against"]["failed"]) == (["shapes"],) * 2
    assert (metrics["accuracy"], metrics["label_accuracy"]) == (pytest.approx(0.5), 1)


def test_a_renamed_class_is_compared_with_its_old_self(ensemble):
    ensemble.classes.rename("shapes", "circle", "disc")
    tests = {"shapes": [(image, label.replace("circle", "disc")) for image, label in TEST]}
    own = ensemble.evaluate(tests, against=3)["against"]["tasks"]["shapes"]
    assert own["classes"]["disc"] == {"before": 1, "after": 1, "drop": 0, "support": 10}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_drop": 0.1}, "needs `against`"),
        ({"against": 2, "max_drop": 5}, "is a fraction"),
        ({"against": 9}, "no version 9"),
        ({"against": 2, "max_drop": 0.1}, "would check nothing"),
    ],
)
def test_a_comparison_that_cannot_fail_is_refused(ensemble, options, message):
    with pytest.raises(ExpertGateError, match=message):
        ensemble.evaluate({"digits": glyphs("017", 1)}, **options)
