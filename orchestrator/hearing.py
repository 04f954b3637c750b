"""One batch, between the gates' verdict and the experts' answers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from orchestrator.gating.arbiter import PaperArbiter
from orchestrator.gating.routing import Score
from workloads.base import Encoding, Expert, Json


class Decision(NamedTuple):
    task: str
    answer: Json
    probabilities: dict[str, float]
    """Empty if the gates were skipped."""
    known: bool


class Hearing:
    """Experts may be heard in any order, so that no row waits for one that it does not need."""

    def __init__(
        self, encoding: Encoding, routes: Sequence[str | Sequence[Score]], arbiter: PaperArbiter
    ) -> None:
        """A row's route is the task that was named for it, or its best gates."""
        self._encoding, self._arbiter = encoding, arbiter
        self._scores = {row: few for row, few in enumerate(routes) if not isinstance(few, str)}
        self._woken = [[r] if isinstance(r, str) else arbiter.rivals(r) for r in routes]
        self._answers: list[dict[str, Json]] = [{} for _ in routes]
        self.shares = _rows_of_tasks(dict(enumerate(self._woken)))
        """The rows that each woken expert is to answer."""

        self._known: dict[int, bool] = {}
        winners = {row: [few[0].task] for row, few in self._scores.items()}
        for task, rows in _rows_of_tasks(winners).items():
            self._known.update(zip(rows, arbiter.known(encoding.features[rows], task), strict=True))

    def hear(self, task: str, expert: Expert) -> dict[int, Decision]:
        """Gives the rows that this expert was the last to answer."""
        rows = self.shares[task]
        for row, answer in zip(
            rows, expert.answer(self._encoding, torch.tensor(rows)), strict=True
        ):
            self._answers[row][task] = answer
        return {
            row: self._decide(row)
            for row in rows
            if len(self._answers[row]) == len(self._woken[row])
        }

    def _decide(self, row: int) -> Decision:
        answers, woken = self._answers[row], self._woken[row]
        if row not in self._scores:
            return Decision(woken[0], answers[woken[0]], {}, known=True)
        confidences = {task: answers[task].get("confidence", 1) for task in woken}
        features = self._encoding.features[row]
        chances = self._arbiter.probabilities(features, self._scores[row], confidences)
        task = max(sorted(woken), key=chances.__getitem__)
        return Decision(task, answers[task], chances, self._known[row])


def _rows_of_tasks(tasks_of_rows: Mapping[int, Sequence[str]]) -> dict[str, list[int]]:
    shares = defaultdict(list)
    for row, tasks in tasks_of_rows.items():
        for task in tasks:
            shares[task].append(row)
    return shares
