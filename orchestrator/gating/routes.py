"""What the gates say about an input, and how a task is selected from that."""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from orchestrator.store.versions import Version
from workloads.errors import ExpertGateError

TOP_K = 5
"""The number of best gates that are kept for each input."""
MAX_CANDIDATES = 256
MIN_CONFIDENCE = 5e-5
"""Experts round their confidences, so 0 stands for anything below this."""

Candidates = tuple[str, ...]
"""The tasks that compete for an input, sorted by name. Empty means all tasks."""


class Scope(NamedTuple):
    """The gates that compete for an input: one version's, of one namespace."""

    version: Version
    candidates: Candidates = ()


class Score(NamedTuple):
    """One gate's reconstruction error on one input. Scores sort best first."""

    error: float
    task: str


class Estimate(NamedTuple):
    """An index's estimate of a Score, up to a constant for each input."""

    error: float
    task: str
    cell: int
    """Gates with like class means share one."""


class Selection(NamedTuple):
    """The task that answers an input."""

    task: str
    probabilities: dict[str, float]
    """Of the top-k tasks, as users see them under `gate`."""
    task_confidence: float
    """The calibrated probability that the task is the right one."""


class Route(NamedTuple):
    """All that the gates know about one input."""

    probabilities: dict[str, float]
    """Of the top-k tasks."""
    contenders: tuple[str, ...]
    """The tasks whose experts must run. There are several only among close tasks of format 1."""
    reliabilities: Mapping[str, Mapping[str, float]] = {}
    """[winner][rival]: a shrinkage factor from 0 to 1 on their log-odds. If absent, it is 1."""
    confidence_weight: float = 0
    """The power of an expert's confidence that multiplies its task's probability."""
    task_confidence: float | None = None
    """Replaces the winner's probability, for gates whose probabilities are not calibrated."""
    known: bool = True
    """Whether the input is in-distribution for the first contender's gate."""
    novelty: float | None = None
    """The share of that gate's own inputs that are more familiar, if the gate can say."""

    def select(self, confidences: Mapping[str, float]) -> Selection:
        """Select a task, given the confidence of each contender's expert."""
        odds = {
            task: self.probabilities[task] * max(MIN_CONFIDENCE, c) ** self.confidence_weight
            for task, c in confidences.items()
        }
        winner = max(sorted(odds), key=odds.__getitem__)
        reranked = redistribute(self.probabilities, odds)

        reliability = self.reliabilities.get(winner, {})
        odds = {t: (p / reranked[winner]) ** reliability.get(t, 1) for t, p in reranked.items()}
        probabilities = {task: value / sum(odds.values()) for task, value in odds.items()}
        return Selection(winner, probabilities, self.task_confidence or probabilities[winner])

    def settle(self, members: Container[str], odds: Mapping[str, float]) -> "Route":
        """Let a family's odds for its likeliest members replace the gates', and name the winner."""
        outranked = {task: 0.0 for task in self.probabilities if task in members}
        shared = redistribute(self.probabilities, outranked | dict(odds))
        ranked = sorted(shared.items(), key=lambda item: (-item[1], item[0]))
        winner = max(sorted(odds), key=odds.__getitem__)
        probabilities = dict(ranked[:TOP_K]) | {winner: shared[winner]}
        return self._replace(probabilities=probabilities, contenders=(winner,))


class Gates(Protocol):
    """All the gates of a store: a `Router` in this process, or a `GatePool` of actors."""

    def load(self, version: Version) -> None:
        """Load this version's gates ahead of use, or raise ExpertGateError."""

    def route(self, features: Tensor, scopes: Sequence[Scope]) -> list[Route | ExpertGateError]:
        """Route each row of [batch, width] features. One that needs a damaged gate fails alone."""

    def total_errors(
        self, version: Version, features: Tensor, include: str | None = None
    ) -> dict[str, float]:
        """Sum errors over [rows, width] features, for the nearest few dozen gates and `include`."""


def as_candidates(tasks: Iterable[str]) -> Candidates:
    """Sort and deduplicate the tasks that a user named."""
    if len(distinct := set(tasks)) > MAX_CANDIDATES:
        raise ExpertGateError(
            f"{len(distinct)} tasks are named. Name up to {MAX_CANDIDATES}, or none to use all.",
            "invalid_option",
        )
    return tuple(sorted(distinct))


def softmax(logits: Mapping[str, float]) -> dict[str, float]:
    """Turn each task's logit into a probability."""
    highest = max(logits.values())
    odds = {task: math.exp(logit - highest) for task, logit in logits.items()}
    return {task: value / sum(odds.values()) for task, value in odds.items()}


def redistribute(probabilities: Mapping[str, float], odds: Mapping[str, float]) -> dict[str, float]:
    """Share out the total probability of some tasks among them, in proportion to these odds."""
    scale = sum(probabilities.get(task, 0) for task in odds) / sum(odds.values())
    return {**probabilities, **{task: scale * value for task, value in odds.items()}}
