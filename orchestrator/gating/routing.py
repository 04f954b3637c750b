"""The paper's formulas on reconstruction errors, and the gather half of scatter-gather."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple, Protocol

from torch import Tensor

from orchestrator.store.records import Version
from workloads.errors import ExpertGateError

BEST_FEW = 5
UNRELATED = -999.0
"""The formula has no floor, and below this its digits say nothing."""
MAX_CANDIDATES = 256

Candidates = tuple[str, ...]
"""The tasks whose gates compete for an input, in order of name. Empty means all."""


class Score(NamedTuple):
    """One gate's view of one input. Scores sort best first."""

    error: float
    task: str


class Gates(Protocol):
    """All the gates of a store, wherever they are held."""

    def load(self, version: Version) -> None:
        """Have this version's gates ready, or raise ExpertGateError."""

    def best(self, version: Version, features: Tensor) -> list[list[Score]]:
        """For each input, the best few gates in order."""

    def total_errors(
        self, version: Version, features: Tensor, also: str | None = None
    ) -> dict[str, float]:
        """Errors summed over the inputs, for the best few dozen gates and any one that is named."""


def candidates(named: Iterable[str]) -> Candidates:
    """From the tasks that a user named, in any order and with any repeats."""
    if len(distinct := set(named)) > MAX_CANDIDATES:
        raise ExpertGateError(
            f"{len(distinct)} tasks are named. Name up to {MAX_CANDIDATES}, or none to use all."
        )
    return tuple(sorted(distinct))


def gather(shards: Iterable[Sequence[Sequence[Score]]]) -> list[list[Score]]:
    """The best few of all, from each shard's best few."""
    return [sorted(chain(*scores))[:BEST_FEW] for scores in zip(*shards, strict=True)]


def gate_probabilities(errors: Mapping[str, float], temperature: float) -> dict[str, float]:
    """p_i = exp(-er_i / t) / Σ_j exp(-er_j / t)"""
    least = min(errors.values())
    odds = {task: math.exp((least - error) / temperature) for task, error in errors.items()}
    return {task: value / sum(odds.values()) for task, value in odds.items()}


def relatedness(own_error: float, other_error: float) -> float:
    """Rel(k, a) = 1 - (Er_a - Er_k) / Er_k, from mean errors on the validation data of k."""
    return max(UNRELATED, 1 - (other_error - own_error) / own_error)
