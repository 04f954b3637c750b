import re
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks.workloads.graphs import f1, true_graph
from orchestrator import ExpertGateError
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_weights
from tests.support import MARKUP
from workloads.thoughts import attention, synthetic
from workloads.thoughts.graph import draw_graph

STEPS = 600
SYSTEM = synthetic.make_system(0, 12)
NEAR = synthetic.perturb(SYSTEM, 3, seed=5)


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    root = tmp_path_factory.mktemp("logs")
    for name, system in {"old": SYSTEM, "near": NEAR}.items():
        synthetic.write_log(root / name / "train.csv", synthetic.simulate(system, 300, seed=0))
        synthetic.write_log(root / name / "test.csv", synthetic.simulate(system, 50, seed=1))
    return {name: root / name for name in ("old", "near")}


@pytest.fixture(scope="module")
def ensemble(learn_ensemble, logs):
    return learn_ensemble("thoughts", logs, steps=STEPS)


def rows(system):
    steps = synthetic.simulate(system, 1, seed=2)[0, :2].tolist()
    return [{f"X{at}": value for at, value in reversed(list(enumerate(row)))} for row in steps]


def test_the_graph_is_found(ensemble):
    for task, system in zip(ensemble.tasks(), [SYSTEM, NEAR], strict=True):
        assert f1(task["graph"], true_graph(system)) > 0.9


def test_without_the_sparsity_penalty_the_graph_is_not_found(learn_ensemble, logs, monkeypatch):
    monkeypatch.setattr(attention, "SPARSITY", 0)
    [task] = learn_ensemble("thoughts", {"old": logs["old"]}, steps=STEPS).tasks()
    assert f1(task["graph"], true_graph(SYSTEM)) < 0.8


def test_lwf_keeps_just_the_rules_that_still_hold(ensemble):
    store = Store(ensemble.path)
    old, new = (load_weights(store, task.expert) for task in store.snapshot().tasks.values())
    same = (old["networks.middle"] == new["networks.middle"]).flatten(1).all(1)
    assert not same[:3].any()
    assert same[3:].sum() >= 8
    assert (ensemble.tasks()[1]["parent"], ensemble.tasks()[1]["transfer"]) == ("old", "lwf")


def test_regimes_are_told_apart_and_the_verifier_is_calibrated(ensemble, logs):
    metrics = ensemble.evaluate(logs)
    assert metrics["routing_accuracy"] > 0.9
    assert metrics["error_ratio"] < 0.05
    assert metrics["verified"] == pytest.approx(0.9, abs=0.04)


def test_a_statement_names_its_reasons_and_is_verified(ensemble):
    earlier, latest = rows(SYSTEM)
    [answer] = ensemble.predict({"rows": [earlier, latest], "target": "x5"}, task="old")
    expected = 1.3 * np.tanh(SYSTEM[5] @ [latest[f"X{at}"] for at in range(12)])
    claim, reasons = answer["statement"].split("because")
    assert float(re.match(r"x5 will be about (\S+)", claim)[1]) == pytest.approx(expected, abs=0.15)
    assert set(re.findall(r"x\d+", reasons)) == set(true_graph(SYSTEM)["x5"])

    [spoiled] = ensemble.predict({"rows": [earlier, latest | {"X5": 3}]}, task="old", reject=False)
    assert abs(answer["verdicts"]["x5"]["z"]) < 3 < spoiled["verdicts"]["x5"]["z"]
    assert not spoiled["verdicts"]["x5"]["holds"]


def test_another_regime_is_unknown_and_a_missing_column_is_named(ensemble):
    lacking = [{name: v for name, v in row.items() if name != "X3"} for row in rows(SYSTEM)]
    strange, short = ensemble.predict(
        {"rows": rows(synthetic.make_system(9, 12))}, {"rows": lacking}
    )
    assert (strange["known"], strange["statement"]) == (False, None)
    assert "missing: 'x3'" in short["error"]


def test_a_running_total_is_predicted_far_beyond_where_it_was_seen(learn_ensemble, tmp_path):
    def log(name, start, seed):
        load, noise = np.random.default_rng(seed).normal(size=(2, 600))
        total = start + np.cumsum(np.roll(5 + load, 1) + 0.05 * noise)
        return synthetic.write_log(tmp_path / name, np.stack([load, total], 1)[None])

    ensemble = learn_ensemble("thoughts", {"meter": log("early.csv", 1e7, 0)}, steps=STEPS)
    metrics = ensemble.evaluate({"meter": log("late.csv", 5e7, 1)})
    assert metrics["rejected"] < 0.02
    assert metrics["verified"] > 0.85
    [answer] = ensemble.predict(tmp_path / "late.csv")
    assert list(answer["thoughts"]["x1"]["because"]) == ["x1", "x0"]
    assert answer["thoughts"]["x1"]["margin"] < 0.15


def test_a_duplicate_of_an_old_task_needs_confirmation(learn_ensemble, logs):
    with pytest.raises(ExpertGateError, match="% of the inputs of 'old'"):
        learn_ensemble("thoughts", {"old": logs["old"], "twin": logs["old"] / "test.csv"}, steps=20)


def test_names_stay_text_in_the_graph():
    drawing = ElementTree.fromstring(draw_graph({MARKUP: ["a\0&"], "a\0&": ["a\0&"]}))
    assert [text.text for text in drawing.findall(".//{*}text")] == [MARKUP[:16], "a&"]
    assert len(drawing.findall("{*}path")) == 1


def test_a_query_that_holds_several_episodes_is_refused(ensemble):
    log = synthetic.simulate(SYSTEM, 2, seed=2)[:, :2].reshape(4, 12).tolist()
    header = ",".join(["episode", *(f"x{index}" for index in range(12))])
    lines = [",".join(map(str, [step // 2, *row])) for step, row in enumerate(log)]
    one, two = ensemble.predict(*("\n".join([header, *lines[:n]]).encode() for n in (2, 4)))
    assert ("error" in one, "holds 2 episodes" in two["error"]) == (False, True)
