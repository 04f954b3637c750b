"""A task gains classes, samples and corrections, with none of its old data."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from orchestrator import Ensemble, ExpertGateError
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_weights
from tests.support import (
    agree,
    contents,
    extend_here,
    glyphs,
    learn_here,
    learned_record,
    shapes,
    write_folders,
)
from workloads.classifier import cache
from workloads.classifier.tuning import Examples

KEPT = Path(__file__).parents[1] / "store" / "kept" / "format-1" / "store"


def class_means(root, name="task"):
    store = Store(root)
    task = store.snapshot().task(name)
    gate = load_weights(store, task.gate)
    order = sorted(range(len(task.classes)), key=task.classes.__getitem__)
    return gate["counts"][order], gate["means"][order]


def assert_same_means(one, other):
    (counts, means), (other_counts, other_means) = class_means(one), class_means(other)
    assert counts.tolist() == other_counts.tolist()
    torch.testing.assert_close(means, other_means, atol=0.02, rtol=0)


def metrics(root, pairs, name="task"):
    return Ensemble.open(root).evaluate({name: pairs})


@pytest.fixture
def two(blank):
    learn_here(blank, "task", glyphs("01"), depth=0)
    return blank


@pytest.mark.parametrize("name", ["digits", "shapes"], ids=["with an adapter", "a head"])
def test_one_new_class_alone_is_learned_and_the_old_ones_stay(learned_copy, data, tmp_path, name):
    before, old = contents(learned_copy), metrics(learned_copy, data / name, name)["accuracy"]
    folder = write_folders(tmp_path / "new", glyphs("X"))
    record = extend_here(learned_copy, name, folder, agree)
    assert (record["extension"]["new_classes"], record["classes"][-1]) == (["X"], "X")
    assert metrics(learned_copy, glyphs("X", seed=1), name)["answered_accuracy"] >= 0.8
    assert metrics(learned_copy, data / name, name)["accuracy"] >= old - 0.1
    assert before.items() < contents(learned_copy).items()
    ensemble = Ensemble.open(learned_copy)
    assert [task["name"] for task in ensemble.tasks()] == ["shapes", "stripes", "digits"]
    entry = ensemble.history()[-1]
    assert (entry["action"], entry["summary"]) == ("extend", "samples added 20; new classes X")


@pytest.mark.parametrize("label", ["0", "X"], ids=["of an old class", "of a new class"])
def test_one_image_is_enough(two, label):
    [(image, _)] = pairs = glyphs(label, 1, seed=5)
    assert extend_here(two, "task", pairs)["samples"] == 41
    assert Ensemble.open(two).predict(image, reject=False)[0]["label"] == label


def grainy_negative(image, rng):
    """Each pixel is taken from near by. Pillow's `effect_spread` cannot be seeded."""
    pixels = 255 - np.asarray(image.convert("L"))
    places = np.indices(pixels.shape) + rng.integers(-4, 5, (2, *pixels.shape))
    return Image.fromarray(pixels[*places.clip(0, min(pixels.shape) - 1)])


def test_a_new_style_becomes_known_and_the_old_one_stays_known(blank):
    def negatives(each, seed):
        rng = np.random.default_rng(seed)
        return [(grainy_negative(image, rng), label) for image, label in shapes(each, seed)]

    learn_here(blank, "task", shapes(150), depth=0)
    assert metrics(blank, negatives(20, 1))["rejected"] > 0.5
    extend_here(blank, "task", negatives(10, 2), depth=0)
    assert metrics(blank, negatives(50, 1))["rejected"] <= 0.15
    assert metrics(blank, shapes(20, 1))["answered_accuracy"] >= 0.9


def test_a_grown_folder_gives_only_what_is_new_and_a_rerun_changes_nothing(
    blank, tmp_path, monkeypatch
):
    folder = write_folders(tmp_path / "task", pairs := glyphs("01"))
    learn_here(blank, "task", folder, depth=0)
    write_folders(folder, pairs + glyphs("17", 4, seed=1) * 2)
    extracted, write = [], cache.Rows.append
    monkeypatch.setattr(cache.Rows, "append", lambda r, x: extracted.append(len(x)) or write(r, x))
    change = extend_here(blank, "task", folder)["extension"]
    assert (change["added"], change["already_learned"], set(extracted)) == (8, 40, {8})
    before = contents(blank)
    assert extend_here(blank, "task", folder)["unchanged"]
    assert contents(blank) == before


def test_wrong_labels_are_listed_and_correcting_them_gives_the_clean_task(blank, tmp_path):
    clean, wrong = shapes(30), {3: "circle", 17: "circle", 44: "triangle"}
    learn_here(other := shutil.copytree(blank, tmp_path / "clean"), "task", clean, depth=0)
    noisy = [(image, wrong.get(n, label)) for n, (image, label) in enumerate(clean)]
    folder = write_folders(tmp_path / "noisy", noisy)
    suspects = learned_record(blank, "task", folder, depth=0)["suspects"]
    listed = {int(Path(each["input"]).stem): each["suggested"] for each in suspects}
    assert listed == {n: clean[n][1] for n in wrong}

    fixes = [(Path(each["input"]).read_bytes(), each["suggested"]) for each in suspects]
    change = extend_here(blank, "task", fixes)["extension"]
    assert (change["corrected"], change["added"]) == (3, 0)
    assert_same_means(blank, other)
    assert extend_here(blank, "task", fixes)["unchanged"]
    with pytest.raises(ExpertGateError, match=r"corrected before.*circle/17\.png"):
        extend_here(blank, "task", folder)


def test_a_folder_of_images_is_the_class_of_its_name_if_that_is_known_or_declared(two, tmp_path):
    write_folders(tmp_path / "more", glyphs("1X", 3, seed=4))
    assert extend_here(two, "task", tmp_path / "more/1")["samples"] == 43
    with pytest.raises(ExpertGateError, match=r"add `as_class=\['X'\]`"):
        extend_here(two, "task", tmp_path / "more/X")
    record = extend_here(two, "task", tmp_path / "more/X", as_class="X")
    assert (record["classes"], record["notes"]) == (["0", "1", "X"], [])


def test_an_image_that_was_in_two_classes_ends_in_the_one_that_is_given(blank):
    (image, _), *_ = pairs = glyphs("01", 10)
    learn_here(blank, "task", [*pairs, (image, "1")], depth=0)
    extend_here(blank, "task", [(image, "0")])
    assert class_means(blank)[0].tolist() == [10, 10]


def test_emptying_a_class_is_asked_about(blank):
    pairs = glyphs("017", 5)
    learn_here(blank, "task", pairs, depth=0)
    moved = [(image, "1") for image, label in pairs if label == "0"]
    with pytest.raises(ExpertGateError, match="every sample of '0'"):
        extend_here(blank, "task", moved)
    assert extend_here(blank, "task", moved, agree)["classes"] == ["1", "7"]
    assert class_means(blank)[0].tolist() == [10, 5]
    with pytest.raises(ExpertGateError, match="a task needs two"):
        extend_here(blank, "task", [(image, "7") for image, _ in pairs], agree)


@pytest.fixture(scope="module")
def whole(blank_original, tmp_path_factory):
    """Some parts, a store that has learned the first, and one that has learned all at once."""
    parts = [glyphs("01", 6), glyphs("7", 6), glyphs("04", 3, seed=1), glyphs("47", 2, seed=2)]
    first, root = (
        shutil.copytree(blank_original, tmp_path_factory.mktemp("order") / "store") for _ in "ab"
    )
    learn_here(first, "task", parts[0], depth=0)
    learn_here(root, "task", [pair for part in parts for pair in part], depth=0)
    return parts, first, root


@settings(max_examples=4)
@given(order=st.permutations([1, 2, 3]))
def test_the_order_of_additions_does_not_matter(whole, tmp_path_factory, order):
    parts, first, at_once = whole
    root = shutil.copytree(first, tmp_path_factory.mktemp("order") / "store")
    for index in order:
        extend_here(root, "task", parts[index])
    assert_same_means(root, at_once)
    one, other = (
        [r["label"] for r in Ensemble.open(each).predict(glyphs("0147", 10, 7), reject=False)]
        for each in (root, at_once)
    )
    assert sum(a != b for a, b in zip(one, other, strict=True)) <= 1


def test_enough_hard_images_tune_the_adapter_by_lwf_unless_the_depth_is_0(learned_copy, tmp_path):
    pairs, other = glyphs("OQGC", 15), shutil.copytree(learned_copy, tmp_path / "other")
    record = extend_here(learned_copy, "digits", pairs, agree)
    assert "With the adapter tuned" in record["reason"]
    is_kept = "not kept" not in record["reason"]
    assert ("distillation" in record["losses"], record["depth"]) == (is_kept, 2)
    assert metrics(learned_copy, glyphs("17OQGC", seed=1), "digits")["accuracy"] > 0.5
    assert "as asked" in extend_here(other, "digits", pairs, agree, depth=0)["reason"]


@pytest.mark.parametrize("name", ["Triangle", "tri angle", "circle_"])
def test_a_near_twin_of_a_class_is_queried(learned_copy, name):
    pairs = [(image, name) for image, _ in glyphs("X", 3)]
    with pytest.raises(ExpertGateError, match="spelled almost as") as refusal:
        extend_here(learned_copy, "shapes", pairs)
    assert refusal.value.code == "confirmation_required"
    assert name in extend_here(learned_copy, "shapes", pairs, agree)["classes"]


def test_taking_another_tasks_inputs_is_asked_about(learned_copy):
    with pytest.raises(ExpertGateError, match="% of the inputs of 'shapes'"):
        extend_here(learned_copy, "stripes", shapes(30, seed=3), depth=0)


@pytest.mark.parametrize("other", ["extend", "rename", "remove"])
def test_of_two_changes_to_one_task_at_once_the_later_is_refused(two, other):
    ensemble = Ensemble.open(two)
    waiting = [
        {
            "extend": lambda: extend_here(two, "task", glyphs("4", 5)),
            "rename": lambda: ensemble.classes.rename("task", "0", "zero"),
            "remove": lambda: ensemble.remove("task"),
        }[other]
    ]

    def meanwhile(step):
        if "updating the gate" in step.activity and waiting:
            waiting.pop()()

    with pytest.raises(ExpertGateError, match="changed this task") as refusal:
        extend_here(two, "task", glyphs("7", 5), progress=meanwhile)
    assert (refusal.value.code, ensemble.history()[-1]["action"]) == ("conflict", other)


def test_a_change_to_another_task_meanwhile_does_not_stop_it(learned_copy):
    ensemble = Ensemble.open(learned_copy)

    def meanwhile(step):
        if "updating the gate" in step.activity:
            ensemble.remove("stripes")

    extend_here(learned_copy, "shapes", shapes(3, seed=8), progress=meanwhile)
    assert {task["name"]: task["samples"] for task in ensemble.tasks()} == {
        "shapes": 66,
        "digits": 90,
    }


def test_a_task_of_format_1_is_refused_with_the_reason_but_its_classes_can_be_renamed(tmp_path):
    ensemble = Ensemble.open(root := shutil.copytree(KEPT, tmp_path / "store"))
    with pytest.raises(ExpertGateError, match="format 1, which kept neither"):
        extend_here(root, "warm", shapes(2))
    old = next(task["classes"][0] for task in ensemble.tasks() if task["name"] == "warm")
    ensemble.classes.rename("warm", old, "renamed")
    records = ensemble.predict(KEPT.with_name("inputs"), task="warm", reject=False)
    assert "renamed" in {record["label"] for record in records}
    assert all(0 <= record["novelty"] <= 1 for record in records)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [("absent", {}, "no task named"), ("task", {"replace": True}, "does not go with")],
)
def test_it_needs_a_task_and_no_other_start(two, name, options, message):
    with pytest.raises(ExpertGateError, match=message):
        extend_here(two, name, glyphs("7", 2), **options)


def test_an_adapter_is_not_tuned_on_labels_that_are_plainly_wrong(blank, monkeypatch):
    clean, tuned_on = shapes(30), []
    wrong = {3: "circle", 17: "circle", 40: "triangle", 52: "triangle"}
    noisy = [(image, wrong.get(n, label)) for n, (image, label) in enumerate(clean)]
    inputs = Examples.inputs
    monkeypatch.setattr(
        Examples,
        "inputs",
        lambda self, *given: tuned_on.extend(self.rows.tolist()) or inputs(self, *given),
    )
    task = learn_here(blank, "task", noisy, depth=1)
    assert (len(set(tuned_on)) > 40, wrong.keys() & tuned_on) == (True, set())
    assert "leave out 4 images" in task.reason
    assert class_means(blank)[0].sum() == 60
