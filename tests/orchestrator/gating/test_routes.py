import math

import pytest

from orchestrator.gating.routes import Route, softmax
from orchestrator.learning.learner import relatedness

PROBABILITIES = {"a": 0.5, "b": 0.3, "c": 0.2}


def test_relatedness_falls_as_the_old_gates_error_rises():
    assert relatedness(own_error=10, other_error=10) == pytest.approx(1)
    assert relatedness(own_error=10, other_error=12) == pytest.approx(0.8)


def test_softmax_does_not_overflow():
    probabilities = softmax({"a": 1002, "b": 1000})
    assert probabilities["a"] == pytest.approx(1 / (1 + math.exp(-2)))
    assert sum(probabilities.values()) == pytest.approx(1)


def test_close_tasks_share_out_their_own_probability_by_logit_and_confidence():
    route = Route(True, PROBABILITIES, {"a": 0, "b": 0}, confidence_weight=1)
    selection = route.select({"a": 0.25, "b": 0.75})
    assert selection.task == "b"
    assert selection.probabilities == pytest.approx({"a": 0.2, "b": 0.6, "c": 0.2})


def test_an_unreliable_lead_keeps_the_winner_but_lowers_its_confidence():
    route = Route(True, {"a": 0.5, "b": 0.5}, {"a": math.log(9), "b": 0}, 0, {"a": {"b": 0.5}})
    selection = route.select({"a": 1, "b": 1})
    assert (selection.task, selection.task_confidence) == ("a", pytest.approx(0.75))
