"""A sparse one-step forecaster. Each variable's rule is a small MLP on a few parent variables."""

import math
from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workloads.base import Weights

MAX_PARENTS = 4
WIDTH = 32
STORED_KEYS = {"networks.log_std": "networks.log_spread", "differenced": "carried"}
"""The keys of these tensors in a store, whose format is fixed. Others use their own names."""


class BatchedMLP(nn.Module):
    """An independent MLP for each target, batched together, with a Gaussian output.

    They share no weights, so that a child can inherit any one of them alone. `values`, `middle` and
    `last` are the three layers' weights.
    """

    def __init__(self, targets: int, inputs: int) -> None:
        super().__init__()
        self.values = nn.Parameter(0.3 * torch.randn(targets, inputs, WIDTH))
        self.middle = nn.Parameter(torch.randn(targets, WIDTH, WIDTH) / math.sqrt(WIDTH))
        self.last = nn.Parameter(torch.zeros(targets, WIDTH, 1))
        self.biases = nn.Parameter(torch.zeros(targets, 1, 2 * WIDTH + 1))
        self.log_std = nn.Parameter(torch.zeros(targets))

    def forward(self, inputs: Tensor) -> Tensor:
        """Map [batch, targets, inputs] to [batch, targets] means, all standardised."""
        first, second, third = self.biases.split(WIDTH, 2)
        hidden = F.silu(first.baddbmm(inputs.transpose(0, 1), self.values))
        hidden = F.silu(second.baddbmm(hidden, self.middle))
        predicted: Tensor = third.baddbmm(hidden, self.last)[..., 0].T
        return predicted

    def nll(self, inputs: Tensor, future: Tensor) -> Tensor:
        """Return the mean Gaussian negative log-likelihood, without its constant."""
        residuals: Tensor = (self(inputs) - future) * (-self.log_std).exp()
        return (residuals.square() / 2 + self.log_std).mean()


class Rules(nn.Module):
    """The rules of all variables. Row i of every tensor belongs to the rule for variable i."""

    parents: Tensor
    """[variables, MAX_PARENTS] variable indices, padded with -1."""
    means: Tensor
    """[variables, MAX_PARENTS + 1]: the means of the parents, then of the target."""
    scales: Tensor
    differenced: Tensor
    """[variables]: whether the rule predicts the change, and not the next value itself."""

    def __init__(self, variables: int) -> None:
        super().__init__()
        self.networks = BatchedMLP(variables, MAX_PARENTS)
        self.register_buffer("parents", torch.full((variables, MAX_PARENTS), -1))
        self.register_buffer("means", torch.zeros(variables, MAX_PARENTS + 1))
        self.register_buffer("scales", torch.ones(variables, MAX_PARENTS + 1))
        self.register_buffer("differenced", torch.zeros(variables, dtype=torch.bool))

    @classmethod
    def from_state_dict(cls, weights: Weights) -> Self:
        """Build rules of the right size for these tensors."""
        rules = cls(len(weights["parents"]))
        rules.load_state_dict(weights)
        return rules

    @classmethod
    def load(cls, stored: Weights) -> Self:
        """Build the rules from an expert's stored weights."""
        names = {key: name for name, key in STORED_KEYS.items()}
        return cls.from_state_dict({names.get(key, key): tensor for key, tensor in stored.items()})

    def save(self) -> Weights:
        """Return the weights under their stored keys."""
        return {STORED_KEYS.get(name, name): tensor for name, tensor in self.state_dict().items()}

    @property
    def std(self) -> Tensor:
        """[variables]: each prediction's standard deviation, in its variable's units."""
        return self.networks.log_std.exp() * self.scales[:, -1]

    def forward(self, rows: Tensor) -> Tensor:
        """Predict the next step from [batch, variables] values, in their original units."""
        standardised: Tensor = self.networks(self._parent_values(rows))
        return self.differenced * rows + self.means[:, -1] + self.scales[:, -1] * standardised

    def nll(self, rows: Tensor, future: Tensor) -> Tensor:
        """Return the mean negative log-likelihood of the next step. Both are [batch, variables]."""
        standardised = (future - self.differenced * rows - self.means[:, -1]) / self.scales[:, -1]
        return self.networks.nll(self._parent_values(rows), standardised.float())

    def z_scores(self, rows: Tensor, future: Tensor) -> Tensor:
        """Return [batch, variables] prediction errors in standard deviations: the verifier."""
        z: Tensor = (future - self(rows)) / self.std
        return z

    def graph(self, names: Sequence[str]) -> dict[str, list[str]]:
        """Map each variable's name to those that its prediction depends on."""
        itself = torch.arange(len(names)).where(self.differenced, -1)
        sources = torch.cat([itself[:, None], self.parents], 1).tolist()
        return {
            name: [names[source] for source in dict.fromkeys(indices) if source >= 0]
            for name, indices in zip(names, sources, strict=True)
        }

    def reindexed(self, old: Sequence[str], new: Sequence[str]) -> tuple["Rules", Tensor]:
        """Reorder the rules from the `old` variable names to the `new`.

        Also return a [new] mask of the usable rules: those that exist, and have all their parents.
        """
        new_index = torch.tensor([new.index(name) if name in new else -2 for name in old] + [-1])
        sources = torch.tensor([old.index(name) if name in old else -1 for name in new])
        weights = {name: weight[sources] for name, weight in self.state_dict().items()}
        parents = new_index[weights["parents"]]
        usable = (sources >= 0) & (parents > -2).all(1)
        return Rules.from_state_dict(weights | {"parents": parents.clamp(min=-1)}), usable

    def copy_from(self, other: "Rules", targets: Tensor) -> None:
        """Copy the rules that a [variables] mask selects from `other`, in place."""
        source = other.state_dict()
        for name, weight in self.state_dict().items():
            weight[targets] = source[name][targets]

    def _parent_values(self, rows: Tensor) -> Tensor:
        """Gather each target's standardised parents, as [batch, variables, MAX_PARENTS]."""
        standardised = (rows[:, self.parents] - self.means[:, :-1]) / self.scales[:, :-1]
        return standardised.where(self.parents >= 0, 0).float()
