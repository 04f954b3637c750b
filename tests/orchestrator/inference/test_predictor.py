import random
from statistics import fmean

import pytest
import torch
from PIL import Image

from orchestrator import Ensemble, ExpertGateError
from tests.support import agree, encoded, file_of, glyphs, learn_here, shapes, stripes
from workloads.classification.backbone import ImageBackbone
from workloads.classification.workload import Classification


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
    passes, run = [], ImageBackbone.encode
    monkeypatch.setattr(
        ImageBackbone, "encode", lambda self, x: passes.append(len(x)) or run(self, x)
    )
    ensemble.predict([image for image, *_ in mixed])
    assert passes == [len(mixed)]


def test_a_contested_input_is_shared_between_twins(learned_copy):
    learn_here(learned_copy, "twin", shapes(30, seed=3), agree, depth=0)
    ensemble = Ensemble.open(learned_copy)
    [clear] = ensemble.predict(stripes(1)[0][0])
    assert clear["gate"]["stripes"] == pytest.approx(1, abs=0.01)
    contested = ensemble.predict(shapes(10, seed=4), reject=False)
    assert {record["task"] for record in contested} == {"shapes", "twin"}
    assert sum(max(r["gate"].values()) for r in contested) / 20 < 0.8, "either is as likely"
    for record in contested:
        assert max(record["gate"], key=record["gate"].get) == record["task"]
        assert sum(record["gate"].values()) == pytest.approx(1, abs=1e-3)


def test_a_strange_image_is_unknown_unless_told_otherwise(ensemble):
    noise = torch.randint(256, (48, 48, 3), generator=torch.Generator().manual_seed(0))
    image = Image.fromarray(noise.byte().numpy())
    [unknown], [forced] = ensemble.predict(image), ensemble.predict(image, reject=False)
    assert (unknown["known"], unknown["task"], unknown["label"]) == (False, None, None)
    assert forced["known"]
    assert unknown["nearest"].items() < forced.items()


@pytest.mark.parametrize(
    "change", [lambda image: image.convert("L"), lambda image: encoded(image, "JPEG", quality=90)]
)
def test_a_drawing_is_still_known_in_grey_or_as_a_jpeg(ensemble, change):
    metrics = ensemble.evaluate({"shapes": [(change(i), label) for i, label in shapes(25, 5)]})
    assert metrics["routing_accuracy"] == 1
    assert metrics["rejected"] <= 0.25


def test_a_named_task_still_calls_a_foreign_input_unknown(ensemble):
    foreign, own = ensemble.predict(shapes(1)[0][0], glyphs("0", 1)[0][0], task="digits")
    assert (foreign["known"], foreign["nearest"]["task"]) == (False, "digits")
    assert (own["label"], own["confidence"]) == ("0", own["label_confidence"])
    [forced] = ensemble.predict(shapes(1)[0][0], task="digits", reject=False)
    assert (forced["known"], forced["task"], forced["gate"]) == (True, "digits", {"digits": 1})


def test_only_the_named_tasks_compete_and_no_other_is_read(learned_copy):
    twin = learn_here(learned_copy, "twin", shapes(30, seed=3), agree, depth=0)
    file_of(learned_copy, twin, "gate").write_bytes(b"damaged")
    ensemble, named = Ensemble.open(learned_copy), ["stripes", "shapes", "stripes"]
    records = ensemble.predict(shapes(5, 4) + stripes(1), task=named, reject=False)
    assert [record["task"] for record in records] == ["shapes"] * 10 + ["stripes"] * 3
    assert {task for record in records for task in record["gate"]} == set(named)
    with pytest.raises(ExpertGateError, match="list of tasks is empty"):
        ensemble.predict(shapes(1), task=[])


@pytest.mark.parametrize("named", [None, ["shapes", "twin"]])
def test_confidence_includes_the_doubt_about_the_task(learned_copy, named):
    learn_here(learned_copy, "twin", shapes(30, seed=3), agree, depth=0)
    ensemble = Ensemble.open(learned_copy)
    contested = ensemble.predict(shapes(50, seed=4), task=named, reject=False)
    assert sum(record["task"] == "twin" for record in contested) > 25
    assert fmean(record["label_confidence"] for record in contested) > 0.85
    assert fmean(record["confidence"] for record in contested) == pytest.approx(0.5, abs=0.1)
    assert max(record["confidence"] for record in contested) < 0.9
    [clear] = ensemble.predict(stripes(1)[0][0])
    assert clear["confidence"] == pytest.approx(clear["label_confidence"], abs=0.01)


def test_an_expert_with_no_confidence_at_all_still_answers(learned_copy, monkeypatch):
    learn_here(learned_copy, "twin", shapes(30, seed=3), agree, depth=0)
    answer = Classification.answer_batch
    monkeypatch.setattr(
        Classification,
        "answer_batch",
        lambda *given: [own | {"confidence": 0} for own in answer(*given)],
    )
    records = Ensemble.open(learned_copy).predict(shapes(1, seed=4), reject=False)
    assert [(r["label"], r["confidence"]) for r in records] == [("triangle", 0), ("circle", 0)]


def test_a_bad_input_fails_alone_and_keeps_its_place(ensemble, tmp_path):
    good = encoded(shapes(1)[0][0])
    records = ensemble.predict(good, good[:200], tmp_path / "absent.png", good)
    assert [record.get("task") for record in records] == ["shapes", None, None, "shapes"]
    assert "truncated" in records[1]["error"]
    assert "does not exist" in records[2]["error"]
    assert records[1]["code"] == records[2]["code"] == "invalid_input"


def test_a_tensor_is_refused_once_not_row_by_row(ensemble):
    [record] = ensemble.predict(torch.zeros(3, 8, 8))
    assert "cannot be read as images" in record["error"]


def test_an_old_version_knows_only_its_own_tasks(learned):
    old = Ensemble.open(learned, at=1)
    assert old.predict(stripes(1), reject=False)[0]["gate"] == {"shapes": 1}
    with pytest.raises(ExpertGateError, match="no task named 'digits'"):
        old.predict(stripes(1), task="digits")


def test_metrics_count_task_and_label_and_average_over_tasks(ensemble):
    (triangle, _), (circle, _) = shapes(1)
    stray = stripes(1)[0][0]
    [guess] = ensemble.predict(stray, task="shapes", reject=False)
    pairs = [(triangle, "triangle"), (circle, "circle"), (circle, "triangle")]
    metrics = ensemble.evaluate(
        {"shapes": [*pairs, (stray, guess["label"])], "stripes": stripes(1)}
    )
    classes = metrics["tasks"]["shapes"].pop("classes")
    assert sum(own["support"] for own in classes.values()) == 4
    assert metrics["tasks"]["shapes"] == {
        "samples": 4,
        "label_accuracy": 0.5,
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


def test_the_workload_gets_all_of_a_batchs_rows_and_experts_in_one_call(
    learned, mixed, monkeypatch
):
    ensemble, images = Ensemble.open(learned), [image for image, *_ in mixed]
    ensemble.predict(images)  # loads the experts
    calls, answer_batch = [], Classification.answer_batch
    monkeypatch.setattr(
        Classification,
        "answer_batch",
        lambda *given: calls.append(given[-1]) or answer_batch(*given),
    )
    ensemble.predict(images)
    [pairs] = calls
    assert {row for row, _ in pairs} == set(range(len(mixed)))
    assert len({expert for _, expert in pairs}) == 3


def test_the_top_answers_start_with_the_answer_and_span_tasks_that_are_close(learned_copy):
    learn_here(learned_copy, "twin", shapes(30, seed=3), agree, depth=0)
    ensemble, inputs = Ensemble.open(learned_copy), shapes(5, seed=4)
    plain = ensemble.predict(inputs, reject=False)
    for alone, record in zip(plain, ensemble.predict(inputs, reject=False, top_k=4), strict=True):
        first, *rest = top = record.pop("top")
        assert record == alone
        assert first.items() <= record.items()
        assert (rest[0]["label"], rest[0]["task"] != first["task"]) == (first["label"], True)
        assert rest == sorted(rest, key=lambda each: -each["confidence"])
        assert sum(each["confidence"] for each in top) == pytest.approx(1, abs=0.01)


def test_novelty_is_a_rank_among_the_tasks_own_inputs_and_sets_the_reject_rate(ensemble):
    inputs = stripes(60, seed=9)
    novelties = [record["novelty"] for record in ensemble.predict(inputs)]
    assert fmean(novelties) == pytest.approx(0.45, abs=0.15)
    for rate in (0, 0.2, 0.5):
        known = [record["known"] for record in ensemble.predict(inputs, reject_rate=rate)]
        assert 1 - fmean(known) == pytest.approx(rate, abs=0.15)
    assert ensemble.predict(Image.new("RGB", (48, 48), "red"))[0]["novelty"] == 1
