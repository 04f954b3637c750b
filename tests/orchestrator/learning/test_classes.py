"""Classes are renamed, merged and dropped with no data, and a rollback undoes it."""

import pytest

from orchestrator import Ensemble, ExpertGateError
from tests.support import agree, contents, extend_here, glyphs

INPUTS = glyphs("017", 10, seed=1)


@pytest.fixture
def ensemble(learned_copy):
    return Ensemble.open(learned_copy)


def labels(ensemble):
    return [record["label"] for record in ensemble.predict(INPUTS, task="digits", reject=False)]


def test_a_rename_changes_only_the_name_and_writes_no_file(ensemble):
    before, files = labels(ensemble), contents(ensemble.path / "files")
    entry = ensemble.classes.rename("digits", "0", "zero")
    assert (entry["action"], entry["summary"]) == ("rename", "'0' to 'zero'")
    assert labels(ensemble) == [label.replace("0", "zero") for label in before]
    assert contents(ensemble.path / "files") == files


def test_a_merge_is_asked_about_and_then_answers_for_both(ensemble):
    before = labels(ensemble)
    with pytest.raises(ExpertGateError, match="merged into '1'"):
        ensemble.classes.rename("digits", "7", "1")
    ensemble.classes.rename("digits", "7", "1", confirm=agree)
    metrics = ensemble.evaluate({"digits": INPUTS})
    assert list(metrics["tasks"]["digits"]["classes"]) == ["0", "1"]
    assert metrics["answered_accuracy"] >= 0.85
    ensemble.rollback(3)
    assert labels(ensemble) == before


def test_a_dropped_class_is_never_answered_and_its_samples_are_forgotten(ensemble, data):
    ensemble.classes.drop("digits", "0", confirm=agree)
    assert set(labels(ensemble)) == {"1", "7"}
    metrics = ensemble.evaluate({"digits": INPUTS}, against=3)
    assert metrics["samples"] == metrics["against"]["tasks"]["digits"]["before"]["samples"] == 20
    assert metrics["answered_accuracy"] >= 0.8
    with pytest.raises(ExpertGateError, match="'0' is one that was dropped"):
        extend_here(ensemble.path, "digits", data / "digits")
    change = extend_here(ensemble.path, "digits", data / "digits", agree)["extension"]
    assert (change["added"], change["already_learned"]) == (30, 60)


def test_data_with_a_former_name_does_not_undo_a_rename_unasked(ensemble, data):
    ensemble.classes.rename("digits", "0", "nought")
    ensemble.classes.rename("digits", "nought", "zero")
    with pytest.raises(ExpertGateError, match="renamed to 'zero'"):
        extend_here(ensemble.path, "digits", data / "digits")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("square", "box", "no class 'square'"),
        ("circle", "circle", "are the same"),
        ("circle", " ", "is blank"),
        ("circle", "triangle", "a task needs two"),
    ],
)
def test_a_wrong_edit_is_refused(ensemble, old, new, message):
    with pytest.raises(ExpertGateError, match=message):
        ensemble.classes.rename("shapes", old, new, confirm=agree)
    assert ensemble.version == 3
