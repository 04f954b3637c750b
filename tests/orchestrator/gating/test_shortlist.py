from types import SimpleNamespace

import torch

from orchestrator.gating.routes import Estimate
from orchestrator.gating.shortlist import FIRST, refine

CROWD = [Estimate(number / 1000, f"crowd {number}", 0) for number in range(200)]
OTHERS = [Estimate(0.2 + number / 1000, f"other {number}", 1) for number in range(10)]


def winner(errors):
    """With the gates that were scored. Any that is not given has an error of 2."""

    def gate_of(task):
        scored.append(task)
        return SimpleNamespace(errors=lambda x: torch.tensor([[errors.get(task, 2.0)]]))

    scored = []
    return refine(torch.zeros(1, 1), {0: CROWD + OTHERS}, gate_of)[0][0].task, scored


def test_a_clear_leader_ends_the_search():
    task, scored = winner({"crowd 0": 1.0})
    assert (task, len(scored)) == ("crowd 0", FIRST)


def test_a_crowded_cell_does_not_hide_the_best_gate_of_another():
    task, scored = winner({"other 0": 1.8, "other 7": 1.0})
    assert task == "other 7"
    assert len(scored) == len(set(scored)) < 30
