"""A rule for each variable: the few that it attends to, and a small network on their values."""

import math
from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workloads.base import Weights

ATTENDED = 4
WIDTH = 32


class Networks(nn.Module):
    """One for each target. They share nothing, so that a rule can be inherited on its own."""

    def __init__(self, targets: int, inputs: int) -> None:
        super().__init__()
        self.values = nn.Parameter(0.3 * torch.randn(targets, inputs, WIDTH))
        self.middle = nn.Parameter(torch.randn(targets, WIDTH, WIDTH) / math.sqrt(WIDTH))
        self.last = nn.Parameter(torch.zeros(targets, WIDTH, 1))
        self.biases = nn.Parameter(torch.zeros(targets, 1, 2 * WIDTH + 1))
        self.log_spread = nn.Parameter(torch.zeros(targets))

    def forward(self, attended: Tensor) -> Tensor:
        """[batch, targets, inputs] to [batch, targets], all standardised."""
        first, second, third = self.biases.split(WIDTH, 2)
        hidden = F.silu(first.baddbmm(attended.transpose(0, 1), self.values))
        hidden = F.silu(second.baddbmm(hidden, self.middle))
        predicted: Tensor = third.baddbmm(hidden, self.last)[..., 0].T
        return predicted

    def surprise(self, attended: Tensor, future: Tensor) -> Tensor:
        """The mean Gaussian negative log-likelihood, less its constant."""
        misses: Tensor = (self(attended) - future) * (-self.log_spread).exp()
        return (misses.square() / 2 + self.log_spread).mean()


class Rules(nn.Module):
    """Every tensor has a row for each target, which is all of that target's rule."""

    parents: Tensor
    """[variables, ATTENDED] numbers of variables, or -1."""
    means: Tensor
    """[variables, ATTENDED + 1]: of its parents, and of the target itself."""
    scales: Tensor
    carried: Tensor
    """[variables]: whether the target is the change from its last value, and not the next value."""

    def __init__(self, variables: int) -> None:
        super().__init__()
        self.networks = Networks(variables, ATTENDED)
        self.register_buffer("parents", torch.full((variables, ATTENDED), -1))
        self.register_buffer("means", torch.zeros(variables, ATTENDED + 1))
        self.register_buffer("scales", torch.ones(variables, ATTENDED + 1))
        self.register_buffer("carried", torch.zeros(variables, dtype=torch.bool))

    @classmethod
    def load(cls, weights: Weights) -> Self:
        rules = cls(len(weights["parents"]))
        rules.load_state_dict(weights)
        return rules

    @property
    def spread(self) -> Tensor:
        """The standard deviation of each prediction, in its variable's units."""
        return self.networks.log_spread.exp() * self.scales[:, -1]

    def forward(self, rows: Tensor) -> Tensor:
        """[batch, variables] to the next step's, in their own units."""
        standard: Tensor = self.networks(self._attended(rows))
        return self.carried * rows + self.means[:, -1] + self.scales[:, -1] * standard

    def surprise(self, rows: Tensor, future: Tensor) -> Tensor:
        standard = (future - self.carried * rows - self.means[:, -1]) / self.scales[:, -1]
        return self.networks.surprise(self._attended(rows), standard.float())

    def verify(self, rows: Tensor, future: Tensor) -> Tensor:
        """The verifier: how many of its own deviations each prediction was off by."""
        z: Tensor = (future - self(rows)) / self.spread
        return z

    def graph(self, names: Sequence[str]) -> dict[str, list[str]]:
        """What each prediction rests on."""
        itself = torch.arange(len(names)).where(self.carried, -1)
        sources = torch.cat([itself[:, None], self.parents], 1).tolist()
        return {
            name: [names[source] for source in dict.fromkeys(own) if source >= 0]
            for name, own in zip(names, sources, strict=True)
        }

    def renamed(self, old: Sequence[str], new: Sequence[str]) -> tuple["Rules", Tensor]:
        """The rules in another order of variables, and which of those have all that they need."""
        places = torch.tensor([new.index(name) if name in new else -2 for name in old] + [-1])
        sources = torch.tensor([old.index(name) if name in old else -1 for name in new])
        weights = {name: weight[sources] for name, weight in self.state_dict().items()}
        parents = places[weights["parents"]]
        whole = (sources >= 0) & (parents > -2).all(1)
        return Rules.load(weights | {"parents": parents.clamp(min=-1)}), whole

    def adopt(self, other: "Rules", targets: Tensor) -> None:
        theirs = other.state_dict()
        for name, weight in self.state_dict().items():
            weight[targets] = theirs[name][targets]

    def _attended(self, rows: Tensor) -> Tensor:
        standard = (rows[:, self.parents] - self.means[:, :-1]) / self.scales[:, :-1]
        return standard.where(self.parents >= 0, 0).float()
