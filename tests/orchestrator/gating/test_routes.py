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


def test_contenders_share_out_their_own_probability_by_confidence():
    route = Route({"a": 0.4, "b": 0.4, "c": 0.2}, ("a", "b"), confidence_weight=1)
    selection = route.select({"a": 0.25, "b": 0.75})
    assert selection.task == "b"
    assert selection.probabilities == pytest.approx({"a": 0.2, "b": 0.6, "c": 0.2})


def test_an_unreliable_lead_keeps_the_winner_but_lowers_its_confidence():
    selection = Route({"a": 0.9, "b": 0.1}, ("a",), {"a": {"b": 0.5}}).select({"a": 1})
    assert (selection.task, selection.task_confidence) == ("a", pytest.approx(0.75))


def test_a_family_shares_out_its_members_probability_even_to_one_that_the_gates_left_out():
    route = Route(PROBABILITIES, ("a",)).settle({"a", "b", "d"}, {"d": 3, "b": 1})
    assert route.contenders == ("d",)
    assert route.probabilities == pytest.approx({"a": 0, "b": 0.2, "c": 0.2, "d": 0.6})
