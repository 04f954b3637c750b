import shutil
from pathlib import Path

import pytest

from orchestrator import Ensemble, ExpertGateError
from orchestrator.data.scratch import cache_root
from orchestrator.store.log import Log
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_weights
from tests.support import agree, contents, glyphs, learn_here, shapes, stripes, write_folders


def with_threshold(root, threshold):
    old = Store(root)
    manifest, changes = old.manifest, old.history()
    gates = manifest.gates.model_copy(update={"lwf_threshold": threshold})
    shutil.rmtree(root / "log")
    Log.begin(old.files, manifest.model_copy(update={"gates": gates}))
    new = Store(root)
    for change in changes:
        new.commit(*change.add)
    return root


def weights(task):
    return task.expert.partition("-")[0]


@pytest.mark.parametrize("order", [1, -1])
def test_the_related_task_is_the_parent_not_the_unrelated(blank, order):
    for name, data in [("digits", glyphs("0147")), ("stripes", stripes(8))][::order]:
        learn_here(blank, name, data, depth=2)
    task = learn_here(blank, "more digits", glyphs("0147", seed=1), agree, depth=2)
    assert (task.describe()["related"], task.parent) == ("digits", "digits")
    assert "most related task is digits" in task.reason


@pytest.mark.parametrize(("threshold", "method"), [(-50, "lwf"), (50, "finetune")])
def test_the_threshold_decides_between_lwf_and_fine_tuning(learned_copy, threshold, method):
    with_threshold(learned_copy, threshold)
    task = learn_here(learned_copy, "new", glyphs("238", 8), parent="digits", depth=2)
    assert task.transfer == method
    assert ("distillation" in task.losses) == (method == "lwf")
    assert f"threshold of {threshold}" in task.reason


def test_distillation_is_non_zero_and_changes_the_weights(learned_copy):
    lwf, tuned, again = (
        learn_here(
            learned_copy, f"{n}", glyphs("238", 8), agree, parent="digits", depth=2, transfer=how
        )
        for n, how in enumerate(["lwf", "finetune", "finetune"])
    )
    assert lwf.losses["distillation"] > 0
    assert weights(tuned) == weights(again), "training repeats exactly, so a difference has a cause"
    assert weights(lwf) != weights(tuned)


@pytest.mark.parametrize("classes", [("012345", "ABCDEFGHIJ"), ("ABCDEFGHIJ", "012345")])
def test_parent_and_child_may_differ_in_their_number_of_classes(blank, classes):
    old, new = classes
    learn_here(blank, "old", glyphs(old, 5), depth=1)
    task = learn_here(blank, "new", glyphs(new, 5), agree, depth=2, transfer="lwf")
    assert (task.parent, task.transfer, task.details["depth"]) == ("old", "lwf", 2)
    answers = Ensemble.open(blank).predict(glyphs(new, 5), task="new", reject=False)
    assert {answer["label"] for answer in answers} == set(new)


def test_answers_carry_the_task_and_class_name_when_tasks_share_a_name(blank):
    learn_here(blank, "five", glyphs("01234"), depth=0)
    learn_here(blank, "three", stripes(), depth=0)
    answers = Ensemble.open(blank).predict(glyphs("0", 1) + stripes(1), reject=False)
    assert [(answer["task"], answer["label"]) for answer in answers] == [
        ("five", "0"),
        ("three", "0"),
        ("three", "45"),
        ("three", "90"),
    ]


def test_an_old_task_needs_none_of_its_data_and_its_files_do_not_change(blank, tmp_path):
    learn_here(blank, "old", write_folders(tmp_path / "old", glyphs("01")), depth=1)
    shutil.rmtree(tmp_path / "old")
    files, probes = contents(blank), glyphs("01", 3, seed=1)
    before = Ensemble.open(blank).predict(probes, reject=False)

    learn_here(blank, "new", stripes(8), depth=1, transfer="lwf")

    assert files.items() < contents(blank).items()
    after = Ensemble.open(blank).predict(probes, reject=False)
    assert [a["label_confidence"] for a in after] == [b["label_confidence"] for b in before]
    assert [answer["label"] for answer in after] == [label for _, label in probes]
    assert not list(filter(Path.is_file, cache_root().rglob("*")))


def test_plain_class_folders_of_uneven_size_need_no_preparation(blank, tmp_path):
    uneven = glyphs("0", 80) + glyphs("1", 6) + glyphs("X", 1)
    task = learn_here(blank, "uneven", write_folders(tmp_path / "uneven", uneven))
    assert task.details["classes"] == ["0", "1", "X"]
    metrics = Ensemble.open(blank).evaluate({"uneven": glyphs("01", 10, seed=1)})
    assert metrics["accuracy"] >= 0.9


def test_a_gate_of_6000_images_does_not_swallow_a_task_of_30(blank):
    learn_here(blank, "large", glyphs("0123456789", 600), depth=0)
    learn_here(blank, "small", glyphs("KMW", 10), depth=0)
    tests = {"large": glyphs("0123456789", 10, seed=1), "small": glyphs("KMW", 30, seed=1)}
    for metrics in Ensemble.open(blank).evaluate(tests)["tasks"].values():
        assert metrics["routing_accuracy"] >= 0.9


def test_a_task_that_overlaps_an_old_one_says_so_and_a_distinct_one_does_not(learned_copy):
    assert learn_here(learned_copy, "letters", glyphs("KW"), depth=0).takes_from == {}
    twin = learn_here(learned_copy, "twin", shapes(30, seed=3), agree, depth=0)
    metrics = Ensemble.open(learned_copy).evaluate({"shapes": shapes(50, seed=4)})
    assert twin.takes_from == {"shapes": pytest.approx(1 - metrics["routing_accuracy"], abs=0.25)}


def test_the_paper_preset_tunes_the_whole_network_and_rejects_nothing(tmp_path):
    options = {"backbone": "resnet18.a1_in1k", "image_size": 48, "preset": "paper"}
    ensemble = Ensemble.create(tmp_path / "store", **options)
    for name, data in [("shapes", shapes(8)), ("stripes", stripes(6))]:
        task = learn_here(ensemble.path, name, data)
        assert (task.details["depth"], task.transfer) == (9, "finetune")
    assert "decoder" in load_weights(Store(ensemble.path), task.gate)
    metrics = ensemble.evaluate({"shapes": shapes(5, 1), "stripes": stripes(5, 1)})
    assert metrics["routing_accuracy"] >= 0.9
    assert ensemble.predict(glyphs("X", 1))[0]["known"]


def test_a_head_only_expert_passes_nothing_on(learned_copy):
    task = learn_here(learned_copy, "more shapes", shapes(8, seed=2), agree, depth=1)
    assert (task.describe()["related"], task.parent, task.transfer) == ("shapes", None, "finetune")
    assert "only a head" in task.reason


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parent": "shapes"}, "only a head"),
        ({"parent": "digits", "depth": 1}, "`depth` of 2 or more"),
        ({"depth": 99}, "from 0 to 9"),
    ],
)
def test_a_plan_that_cannot_be_met_leaves_the_store_as_it_was(learned_copy, options, message):
    files, steps = contents(learned_copy), []
    with pytest.raises(ExpertGateError, match=message):
        learn_here(learned_copy, "new", glyphs("23", 6), progress=steps.append, **options)
    assert contents(learned_copy) == files
    assert not [step for step in steps if "extracting" in step.activity]


def test_a_parent_that_is_removed_meanwhile_is_named(learned_copy):
    def meanwhile(step):
        if step.activity.endswith("fitting the gate"):
            Store(learned_copy).remove("digits")

    with pytest.raises(ExpertGateError, match="no other task named 'digits' to be the parent"):
        learn_here(learned_copy, "new", glyphs("KW", 6), progress=meanwhile, parent="digits")


def test_a_full_cache_is_named(blank):
    def fill(step):
        if step.activity.endswith("extracting features"):
            [folder] = cache_root().glob("learn-*/")
            (folder / "index.json").unlink(missing_ok=True)
            (folder / "index.json").symlink_to("/dev/full")

    with pytest.raises(ExpertGateError, match=f"{cache_root()} .*No space.*EXPERTGATE_CACHE"):
        learn_here(blank, "new", shapes(6), progress=fill)
