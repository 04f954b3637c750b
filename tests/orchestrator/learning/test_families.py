"""Look-alike tasks share an adapter, which settles the routes that are close between them."""

import shutil

import pytest
import torch

from orchestrator import Ensemble, ExpertGateError
from orchestrator.learning.families import MAX_MEMBERS, find_relatives
from orchestrator.store.records import Family
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_family, load_workload
from orchestrator.store.versions import Snapshot
from tests.support import agree, contents, extend_here, file_of, glyphs, learn_here, stripes
from workloads.class_statistics import ClassStatistics
from workloads.classification.backbone import ImageBackbone
from workloads.classifier.adapters import load_adapter
from workloads.classifier.drift import fit_drift

TASKS = {"a": "O8E", "b": "QBF", "c": "0RP"}


def images(name):
    return glyphs(TASKS[name], 8)


def learn(root, name, **options):
    return learn_here(root, name, images(name), agree, depth=1, **options)


def members(root):
    return [family.members for family in Store(root).snapshot().families.values()]


def mismatch(root, task):
    """How far a task's stored class means are from the true ones under the family's adapter,
    over how far those are from each other."""
    store = Store(root)
    snapshot, workload = store.snapshot(), load_workload(store)
    weights = load_family(store, snapshot, snapshot.family_of[task]).weights
    pixels = torch.stack([workload.prepare(image) for image, _ in images(task)])
    labels = torch.tensor([sorted(TASKS[task]).index(label) for _, label in images(task)])
    features = workload.backbone.features(pixels, workload.backbone.place(load_adapter(weights)))
    true = ClassStatistics.of(features, labels, 1).means
    stored = weights["statistics.means"][weights[f"rows.{task}"]]
    return float((stored - true).norm(dim=1).max() / torch.pdist(true).min())


@pytest.fixture(scope="module")
def family(blank_original, tmp_path_factory):
    root = shutil.copytree(blank_original, tmp_path_factory.mktemp("family") / "store")
    learn(root, "a")
    learn_here(root, "stripes", stripes(8))
    learn(root, "b")
    return root


@pytest.fixture
def copy(family, tmp_path):
    return shutil.copytree(family, tmp_path / "store")


@pytest.fixture
def family_rows(monkeypatch):
    """The number of rows in each pass through a family's adapter."""
    seen, run = [], ImageBackbone.adapted_features

    def record(backbone, lower, segments):
        seen.extend([len(lower[-1])] * (len(lower) == 2))  # experts here branch off higher up
        return run(backbone, lower, segments)

    monkeypatch.setattr(ImageBackbone, "adapted_features", record)
    return seen


def test_look_alike_tasks_form_a_family_and_a_distinct_one_pays_nothing(family, family_rows):
    ensemble = Ensemble.open(family)
    a, distinct, b = ensemble.tasks()
    assert (a["family"], distinct["family"], b["family"]) == (3, None, 3)
    assert (distinct["transfer"], "family" in distinct["reason"]) == ("head", False)
    assert "its family (a)" in b["reason"]
    ensemble.predict(stripes(5, seed=1))
    assert family_rows == []
    metrics = ensemble.evaluate({name: glyphs(TASKS[name], 20, seed=1) for name in "ab"})
    assert 0 < sum(family_rows) < 120
    assert metrics["accuracy"] > 0.6


def test_the_report_lists_the_members(family, tmp_path):
    page = Ensemble.open(family).report(output=tmp_path / "report.html").read_text("utf-8")
    assert "Family 3 shares an adapter: a, b<" in page


def test_a_task_that_is_perfect_by_itself_still_tunes_its_familys_adapter(blank):
    learn_here(blank, "one", glyphs("O1", 12))
    task = learn_here(blank, "other", glyphs("QI", 12), agree)
    assert (task.details["validation_accuracy"], task.transfer) == (1, "head")
    assert members(blank) == [("one", "other")]


def test_the_answer_is_the_same_alone_and_in_a_batch_and_its_gate_adds_up(family):
    ensemble, inputs = Ensemble.open(family), glyphs("OQ8B", 2, seed=1) + stripes(1)
    for (image, _), batched in zip(inputs, ensemble.predict(inputs, reject=False), strict=True):
        [alone] = ensemble.predict(image, reject=False)
        assert alone["gate"] == pytest.approx(batched["gate"], abs=0.05)
        assert sum(batched["gate"].values()) == pytest.approx(1, abs=1e-3)
        assert batched["label"] in TASKS.get(batched["task"], ["0", "45", "90"])


def test_a_newcomer_has_exact_statistics_and_old_members_near_ones_in_new_files(copy):
    before = contents(copy)
    learn(copy, "c")
    assert members(copy) == [("a", "b", "c")]
    assert before.items() < contents(copy).items()
    assert mismatch(copy, "c") < 0.03
    assert max(mismatch(copy, "a"), mismatch(copy, "b")) < 0.5

    records = Ensemble.open(copy).predict(glyphs("O0R", 10, seed=1), task=["a", "b"], reject=False)
    assert {task for record in records for task in record["gate"]} == {"a", "b"}


@pytest.mark.parametrize("step", ["fine-tuning", "joining its family"])
def test_a_job_that_is_overtaken_joins_the_family_as_it_is_by_then(copy, step):
    waiting = ["c"]

    def meanwhile(now):
        if step in now.activity and waiting:
            learn(copy, waiting.pop())

    Ensemble.open(copy).remove("b")
    learn(copy, "b", progress=meanwhile)
    assert members(copy) == [("a", "c", "b")]
    assert mismatch(copy, "b") < 0.03
    assert max(mismatch(copy, "a"), mismatch(copy, "c")) < 0.5


def test_two_first_jobs_at_once_found_a_family(blank):
    waiting = ["a"]

    def meanwhile(step):
        if "fine-tuning" in step.activity and waiting:
            learn(blank, waiting.pop())

    learn(blank, "b", progress=meanwhile)
    assert members(blank) == [("a", "b")]


def test_a_family_answers_without_a_removed_member_and_rollback_restores_it(copy, family_rows):
    learn(copy, "c")
    ensemble, inputs = Ensemble.open(copy), glyphs("OQ08BR", 5, seed=1)
    before = ensemble.predict(inputs, reject=False)
    ensemble.remove("a")
    family_rows.clear()
    records = ensemble.predict(inputs, reject=False)
    assert family_rows
    assert "a" not in {task for record in records for task in record["gate"]}
    ensemble.rollback(4)
    assert ensemble.predict(inputs, reject=False) == before

    ensemble.remove("a")
    learn(copy, "b", replace=True)
    ensemble.gc(confirm=agree)
    assert (members(copy), ensemble.check()["faults"]) == ([("c", "b")], [])
    assert not [path for path, content in contents(copy / "files").items() if b"rows.a" in content]


def test_a_damaged_family_fails_only_the_inputs_that_need_it(copy):
    [family] = Store(copy).snapshot().families.values()
    file_of(copy, family, "file").write_bytes(b"")
    ensemble = Ensemble.open(copy)
    assert ensemble.predict(stripes(1), reject=False)[0]["task"] == "stripes"
    with pytest.raises(ExpertGateError, match="checksum"):
        ensemble.predict(glyphs("OQ", 10, seed=1))
    [fault] = ensemble.check()["faults"]
    assert (fault["family"], fault["current"]) == (family.number, True)
    ensemble.rollback(2)
    assert [fault["current"] for fault in ensemble.check()["faults"]] == [False]


def test_a_task_of_depth_0_joins_no_family(copy):
    learn_here(copy, "c", images("c"), agree, depth=0)
    assert members(copy) == [("a", "b")]


def test_a_task_joins_the_most_confused_family_with_room_and_brings_those_that_have_none():
    def family(number, *names):
        return Family(number=number, file=f"{64 * '0'}-{16 * '0'}", members=names)

    full = family(3, *map(str, range(MAX_MEMBERS)))
    families = {1: family(1, "a", "b"), 2: family(2, "c"), 3: full}
    old = Snapshot(None, dict.fromkeys(["a", "b", "c", "near", "far", *full.members]), families)
    confusion = {"a": 0.02, "b": 0.02, "c": 0.03, "0": 0.5, "near": 0.1, "far": 0.001}
    assert find_relatives(old, confusion) == (families[1], ("near",))
    assert find_relatives(old, {"a": 0.01, "far": 0.01}) is None


def test_drift_moves_the_means_of_classes_that_it_was_not_fitted_to():
    generator = torch.Generator().manual_seed(0)
    before, means, change = (torch.randn(n, 30, generator=generator) for n in (500, 4, 30))
    after, expected = (x + x @ change / 10 + 1 for x in (before, means))
    moved = fit_drift(before, after)(ClassStatistics.of(means, torch.arange(4), 1)).means
    assert (moved - expected).norm() < 0.1 * (means + 1 - expected).norm()


def test_a_family_follows_a_members_extension_and_edits(copy, family_rows):
    def labels(characters):
        family_rows.clear()
        records = ensemble.predict(glyphs(characters, 10, seed=1), reject=False, top_k=7)
        assert family_rows
        return {each["label"] for record in records for each in record["top"]} - {"0", "45", "90"}

    ensemble, before = Ensemble.open(copy), mismatch(copy, "b")
    extend_here(copy, "a", glyphs("G", 8), agree)
    assert (members(copy), mismatch(copy, "b")) == ([("a", "b")], pytest.approx(before, abs=0.01))
    assert labels("GQ") == set("O8EGQBF")
    assert ensemble.evaluate({"a": glyphs("G", 20, seed=1)})["accuracy"] > 0.5
    ensemble.classes.rename("a", "G", "g")
    assert labels("GQ") == set("O8EgQBF")
    ensemble.classes.drop("a", "O", confirm=agree)
    assert labels("OGQ8B") == set("8EgQBF")
