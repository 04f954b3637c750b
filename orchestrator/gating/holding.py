"""Some gates, ready to score: all of them in full, or a shortlist for each input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from orchestrator.gating.routing import BEST_FEW, Score
from orchestrator.gating.stack import GateStack
from workloads.base import Weights

SHORTLIST = 96
"""The most gates that are scored in full for one input."""
MARGIN = 1.35
"""A gate is listed if it is among the best few, or within this factor of the least error."""
NEAREST = 64
"""Gates that are scored in full for a whole set of inputs."""
ROWS = 256
"""Inputs that are scored at once."""


class Gate:
    def __init__(self, kind: type[GateStack], weights: Weights) -> None:
        self.full, self.rough = kind.one(weights), kind.rough(weights)


@dataclass(frozen=True)
class Holding:
    tasks: Sequence[str]
    gates: Sequence[Gate]
    """One for each task."""
    pages: Sequence[GateStack]
    """The same gates in the same order, stacked."""
    rough: bool
    """Whether the pages hold only stand-ins."""

    def best(self, features: Tensor) -> list[list[Score]]:
        if not self.tasks:
            return [[] for _ in features]
        errors = self._scan(features)
        if self.rough:
            errors = self._refine(features, _shortlists(errors))
        few = errors.topk(min(BEST_FEW, len(self.tasks)), largest=False)
        return [
            sorted(Score(error, self.tasks[gate]) for error, gate in zip(*row, strict=True))
            for row in zip(few.values.tolist(), few.indices.tolist(), strict=True)
        ]

    def total_errors(self, features: Tensor, also: str | None = None) -> dict[str, float]:
        if not self.tasks:
            return {}
        totals = torch.stack([self._scan(part).sum(0) for part in features.split(ROWS)]).sum(0)
        wanted = totals.argsort()[:NEAREST].tolist()
        wanted += [self.tasks.index(also)] if also in self.tasks else []
        for gate in wanted if self.rough else ():
            totals[gate] = self.gates[gate].full.errors(features).sum()
        return {self.tasks[gate]: float(totals[gate]) for gate in wanted}

    def _scan(self, features: Tensor) -> Tensor:
        return torch.cat([page.errors(features) for page in self.pages], 1)

    def _refine(self, features: Tensor, shortlists: Tensor) -> Tensor:
        """[batch, gates] errors, infinite but for the gates on each input's list."""
        errors = torch.full((len(features), len(self.tasks)), math.inf)
        for gate in shortlists.any(0).nonzero()[:, 0].tolist():
            rows = shortlists[:, gate].nonzero()[:, 0]
            errors[rows, gate] = self.gates[gate].full.errors(features[rows])[:, 0]
        return errors


def _shortlists(rough: Tensor) -> Tensor:
    """[batch, gates] booleans."""
    ranked = rough.topk(SHORTLIST, largest=False).values
    limits = (MARGIN * ranked[:, 0]).clamp(ranked[:, BEST_FEW - 1], ranked[:, -1])
    return rough <= limits[:, None]
