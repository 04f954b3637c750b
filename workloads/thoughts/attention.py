"""Learns which few variables each one depends on."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workloads.drill import Step
from workloads.thoughts.rules import ATTENDED, WIDTH, Networks, Rules

SPARSITY = 0.06
"""The price of attending to one variable, in nats."""
SLOW = 0.5
"""If a variable's steps are this small beside its range, the step is what is predicted."""
RAMP = 0.3
"""The share of the lesson over which the price rises from nothing."""


class Attention(nn.Module):
    """Each target's query meets each name's key.

    Every gate opens at random, by its score. A hard choice from the start would lock in wrong
    parents, since those left out get no gradient.
    """

    def __init__(self, pairs: Tensor, training: Tensor, totals: Tensor) -> None:
        """From [samples, 2, variables]: each row, and the next. Nothing attends to the `totals`."""
        super().__init__()
        variables, (rows, future) = pairs.shape[2], pairs.unbind(1)
        slow = (future - rows)[training].std(0) < SLOW * rows[training].std(0)
        self._totals, self._carried = totals, totals | slow
        pairs = torch.stack([rows, future - self._carried * rows], 1)
        scale, self._mean = (own.float() for own in torch.std_mean(pairs[training], 0))
        self._scale = scale.where(scale > 0, 1)
        self._pairs = ((pairs - self._mean) / self._scale).float()
        self.queries = nn.Parameter(0.1 * torch.randn(variables, WIDTH))
        self.keys = nn.Parameter(torch.randn(variables, WIDTH))
        self.networks = Networks(variables, variables)

    def scores(self) -> Tensor:
        """[targets, variables]; at first, most are open."""
        return (self.queries @ self.keys.T / math.sqrt(WIDTH) + 1).masked_fill(self._totals, -100)

    def forward(self, step: Step) -> dict[str, Tensor]:
        (rows, future), scores = self._pairs[step.rows].unbind(1), self.scores()
        gates = (scores > 0).float()
        if self.training:
            soft = (scores + torch.rand(len(rows), *scores.shape).logit(1e-6)).sigmoid()
            gates = soft + (soft.round() - soft).detach()
        return {
            "surprise": self.networks.surprise(rows[:, None] * gates, future),
            "sparsity": SPARSITY * min(1, step.done / RAMP) * scores.sigmoid().sum(1).mean(),
        }

    @torch.no_grad()
    def rules(self) -> Rules:
        """Of the best few for each target, those that are more often open than shut."""
        variables = len(self.keys)
        best = self.scores().topk(min(ATTENDED, variables))
        parents = best.indices.where(best.values > 0, -1)
        parents = F.pad(parents, (0, ATTENDED - parents.shape[1]), value=-1)
        targets = torch.arange(variables)[:, None]
        weights = {f"networks.{name}": w for name, w in self.networks.state_dict().items()}
        weights["networks.values"] = self.networks.values[targets, parents]
        for name, (of_rows, of_targets) in {"means": self._mean, "scales": self._scale}.items():
            weights[name] = torch.cat([of_rows[parents], of_targets[:, None]], 1)
        return Rules.load(weights | {"parents": parents, "carried": self._carried})
