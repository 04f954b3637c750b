import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.gating.routing import BEST_FEW, Score, gate_probabilities, gather, relatedness


def test_relatedness_falls_as_the_old_gates_error_rises():
    assert relatedness(own_error=10, other_error=10) == pytest.approx(1)
    assert relatedness(own_error=10, other_error=12) == pytest.approx(0.8)


def test_probabilities_are_a_softmax_of_negated_errors():
    probabilities = gate_probabilities({"a": 100, "b": 104}, 2)
    assert probabilities["a"] == pytest.approx(1 / (1 + math.exp(-4 / 2)))
    assert sum(probabilities.values()) == pytest.approx(1)


@given(st.lists(st.floats(0, 1e4), min_size=1, max_size=30), st.integers(1, 6))
def test_gathering_does_not_depend_on_how_gates_are_shared_out(errors, shards):
    scores = [Score(error, f"task {number}") for number, error in enumerate(errors)]
    replies = [[sorted(scores[shard::shards])[:BEST_FEW]] for shard in range(shards)]
    assert gather(replies) == [sorted(scores)[:BEST_FEW]]
