"""Structure learning: finds the few variables that each variable's next value depends on."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workloads.drill import Minibatch
from workloads.thoughts.rules import MAX_PARENTS, WIDTH, BatchedMLP, Rules

SPARSITY = 0.06
"""The penalty for attending to one variable, in nats."""
SLOW_RATIO = 0.5
"""A variable is differenced if its changes have less than this share of its standard deviation."""
WARM_UP = 0.3
"""The fraction of training over which the sparsity penalty warms up from zero."""


class SparseAttention(nn.Module):
    """Learns a binary mask over [targets, variables], from query and key embeddings of names.

    In training the mask is sampled by the straight-through Gumbel-sigmoid estimator (Jang et al.,
    2017). A deterministic mask would lock in wrong parents, as masked inputs get no gradient.
    """

    def __init__(self, pairs: Tensor, training: Tensor, cumulative: Tensor) -> None:
        """Standardise [samples, 2, variables] pairs of steps by the `training` indices.

        `cumulative` marks the running totals, which nothing may attend to.
        """
        super().__init__()
        variables, (rows, future) = pairs.shape[2], pairs.unbind(1)
        slow = (future - rows)[training].std(0) < SLOW_RATIO * rows[training].std(0)
        self._cumulative, self._differenced = cumulative, cumulative | slow
        pairs = torch.stack([rows, future - self._differenced * rows], 1)
        scale, self._mean = (statistic.float() for statistic in torch.std_mean(pairs[training], 0))
        self._scale = scale.where(scale > 0, 1)
        self._pairs = ((pairs - self._mean) / self._scale).float()
        self.queries = nn.Parameter(0.1 * torch.randn(variables, WIDTH))
        self.keys = nn.Parameter(torch.randn(variables, WIDTH))
        self.networks = BatchedMLP(variables, variables)

    def scores(self) -> Tensor:
        """Return the mask's [targets, variables] logits. Most are positive at the start."""
        return (self.queries @ self.keys.T / math.sqrt(WIDTH) + 1).masked_fill(
            self._cumulative, -100
        )

    def forward(self, batch: Minibatch) -> dict[str, Tensor]:
        """Return the negative log-likelihood (reported as `surprise`) and the sparsity penalty."""
        (rows, future), scores = self._pairs[batch.rows].unbind(1), self.scores()
        mask = (scores > 0).float()
        if self.training:
            soft = (scores + torch.rand(len(rows), *scores.shape).logit(1e-6)).sigmoid()
            mask = soft + (soft.round() - soft).detach()
        return {
            "surprise": self.networks.nll(rows[:, None] * mask, future),
            "sparsity": SPARSITY
            * min(1, batch.progress / WARM_UP)
            * scores.sigmoid().sum(1).mean(),
        }

    @torch.no_grad()
    def rules(self) -> Rules:
        """Prune to Rules: each target keeps its top MAX_PARENTS variables with positive logits."""
        variables = len(self.keys)
        best = self.scores().topk(min(MAX_PARENTS, variables))
        parents = best.indices.where(best.values > 0, -1)
        parents = F.pad(parents, (0, MAX_PARENTS - parents.shape[1]), value=-1)
        targets = torch.arange(variables)[:, None]
        weights = {f"networks.{name}": w for name, w in self.networks.state_dict().items()}
        weights["networks.values"] = self.networks.values[targets, parents]
        for name, (of_rows, of_targets) in {"means": self._mean, "scales": self._scale}.items():
            weights[name] = torch.cat([of_rows[parents], of_targets[:, None]], 1)
        return Rules.from_state_dict(
            weights | {"parents": parents, "differenced": self._differenced}
        )
