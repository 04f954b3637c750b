"""One batch, between the gates' verdict and the experts' answers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch

from orchestrator.gating.arbiter import Arbiter
from orchestrator.gating.routing import Candidates, Score
from workloads.base import Encoding, Expert, Json
from workloads.errors import ExpertGateError

K = TypeVar("K")


class Decision(NamedTuple):
    task: str
    answer: Json
    """As the expert gave it."""
    probabilities: dict[str, float]
    """Of the best few gates."""
    chance: float
    """That the task is the right one."""
    known: bool

    def as_told(self) -> Json:
        """The task and its answer, with a confidence that includes the doubt about the task."""
        told = {"task": self.task, **self.answer}
        if (given_task := told.get("confidence")) is None:
            return told
        joint = round(self.chance * given_task, 4)
        return told | {"confidence": joint, "label_confidence": given_task}


class Hearing:
    """Experts may be heard in any order, so that no row waits for one that it does not need.

    A row that needs a file which cannot be read fails alone.
    """

    def __init__(self, encoding: Encoding, among: Sequence[Candidates], arbiter: Arbiter) -> None:
        """Scores each row on the gates of its own candidates."""
        self._encoding, self._among, self._arbiter = encoding, among, arbiter
        self.failures: dict[int, ExpertGateError] = {}
        """The rows that could not be routed. No expert is woken for them."""

        scores: dict[int, list[Score]] = {}
        for tasks, rows in _grouped(enumerate(among)).items():
            with self._failing(rows):
                found = arbiter.scores(encoding.features[rows], tasks)
                scores.update(zip(rows, found, strict=True))
        self._scores = scores

        self._known: dict[int, bool] = {}
        for task, rows in _grouped((row, few[0].task) for row, few in scores.items()).items():
            with self._failing(rows):
                known = arbiter.known(encoding.features[rows], task)
                self._known.update(zip(rows, known, strict=True))

        self._woken = {row: arbiter.rivals(scores[row]) for row in sorted(self._known)}
        self._answers: dict[int, dict[str, Json]] = {row: {} for row in self._woken}
        self.shares = _grouped((row, task) for row, own in self._woken.items() for task in own)
        """The rows that each woken expert is to answer."""

    def hear(self, task: str, expert: Expert) -> dict[int, Decision | ExpertGateError]:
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

    def _decide(self, row: int) -> Decision | ExpertGateError:
        answers, woken, scores = self._answers[row], self._woken[row], self._scores[row]
        confidences = {task: answers[task].get("confidence", 1) for task in woken}
        features = self._encoding.features[row]
        try:
            chances = self._arbiter.probabilities(features, scores, confidences, self._among[row])
        except ExpertGateError as error:
            return error
        task = max(sorted(woken), key=chances.__getitem__)
        chance = self._arbiter.chance(scores, chances[task])
        return Decision(task, answers[task], chances, chance, self._known[row])

    @contextmanager
    def _failing(self, rows: Iterable[int]) -> Iterator[None]:
        try:
            yield
        except ExpertGateError as error:
            self.failures |= dict.fromkeys(rows, error)


def _grouped(pairs: Iterable[tuple[int, K]]) -> dict[K, list[int]]:
    """The rows of each key, from (row, key) pairs."""
    groups = defaultdict(list)
    for row, key in pairs:
        groups[key].append(row)
    return groups
