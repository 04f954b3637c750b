import json

import numpy as np
import pytest

from benchmarks.workloads.factors import score
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_expert
from tests.support import learn_here
from workloads.factors import gridworld
from workloads.factors.selectivity import DiscreteSelectivity
from workloads.pictures import to_base64

STEPS = 700


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    root = tmp_path_factory.mktemp("logs")
    return {
        name: gridworld.write_log(root / f"{name}.parquet", name, 2000, 0)
        for name in gridworld.WORLDS
    }


@pytest.fixture(scope="module")
def ensemble(learn_ensemble, logs):
    return learn_ensemble(
        "factors", {name: logs[name] for name in ("square", "ring")}, "lwf", steps=STEPS
    )


def scores(ensemble):
    store = Store(ensemble.path)
    return score(load_expert(store, store.snapshot().task("square")))


def test_three_factors_are_found_and_actions_recovered(ensemble):
    found = scores(ensemble)
    assert found["factors"] == 3
    assert min(found["worst correlation"], found["four-step recovery"]) > 0.95
    assert found["MIG"] > 0.8


def test_without_selectivity_the_factors_are_mixed(learn_ensemble, logs, monkeypatch):
    monkeypatch.setattr(DiscreteSelectivity, "weight", 0)
    assert (
        scores(learn_ensemble("factors", {"square": logs["square"]}, steps=STEPS, factors=3))["MIG"]
        < 0.6
    )


def test_the_continuous_form_finds_three_directions(learn_ensemble, logs):
    found = scores(
        learn_ensemble("factors", {"square": logs["square"]}, form="continuous", factors=3)
    )
    assert found["factors"] == 3
    assert found["worst correlation"] > 0.95


def test_a_child_s_factors_keep_their_meaning(ensemble, logs):
    parent, child = ensemble.tasks()
    assert (child["parent"], child["transfer"]) == ("square", "lwf")
    assert child["losses"]["distillation"] > 0
    assert child["factors"] == parent["factors"]
    metrics = ensemble.evaluate({"ring": logs["ring"]})
    assert (
        min(metrics[key] for key in ("routing_accuracy", "correlation", "action_accuracy")) > 0.95
    )
    assert metrics["error_ratio"] < 0.4


def test_queries(ensemble):
    start, end = (gridworld.draw("ring", np.array(state)) for state in [(1, 1, 2), (4, 0, 2)])
    query = {
        "state": to_base64(start),
        "actions": ["right"] * 3 + ["up"],
        "next_state": to_base64(end),
    }
    asked, seen, strange, wrong, shape = ensemble.predict(
        json.dumps(query).encode(),
        end,
        gridworld.draw("inverted", np.array((1, 1, 2))),
        {"state": start, "actions": ["jump"]},
        {"state": [1, 2]},
    )
    assert (asked["task"], asked["actions"]) == ("ring", {"right": 3, "up": 1})
    assert asked["factors_after"] == pytest.approx(seen["factors"], abs=0.15)
    assert (strange["known"], strange["factors"]) == (False, None)
    assert "no action 'jump'" in wrong["error"]
    assert "a picture of 11x11, not a list of 2 numbers" in shape["error"]


def test_states_can_be_vectors_in_any_units(learn_ensemble, logs, tmp_path):
    rng, moves = np.random.default_rng(0), {"a": (1, 0), "b": (-1, 0), "c": (0, 1), "d": (0, -1)}
    mix, lines = np.array([[1, 300, 0.002], [1, -200, 0.001]]), ["state;action;next_state"]
    for action in rng.choice(list(moves), 1000):
        place = rng.integers(0, 8, 2)
        lines.append(
            f"{(place @ mix).tolist()};{action};{((place + moves[action]) @ mix).tolist()}"
        )
    (tmp_path / "log.csv").write_text("\n".join(lines))
    ensemble = learn_ensemble("factors", {"square": logs["square"]}, steps=10, factors=2)
    task = learn_here(ensemble.path, "plane", tmp_path / "log.csv", options={"steps": 400})
    assert (task.parent, len(task.details["factors"])) == (None, 2)
    [answer] = ensemble.predict({"state": [3, 3] @ mix, "actions": ["a", "c"]})
    [far] = ensemble.predict({"state": [3, 3] @ mix, "next_state": [1e30, 0, 0]})
    assert far["actions"] is None
    assert answer["state_after"] == pytest.approx([4, 4] @ mix, rel=0.15)


def test_the_report_shows_traversals_without_data(ensemble, tmp_path):
    page = ensemble.report(output=tmp_path / "report.html").read_text("utf-8")
    assert page.count('alt="Each row raises one factor') == 2
