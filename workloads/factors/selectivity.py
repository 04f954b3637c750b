"""Selectivity rewards, which align the latent code with the controllable factors.

A policy is rewarded for changing one factor and no other. Training is off-policy: each logged
action gets an importance weight, so no policy ever has to act in the environment.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workloads.factors.autoencoder import mlp

EPSILON = 0.01
ENTROPY_WEIGHT = 0.05
"""The weight of the policies' entropy bonus."""
LOGIT_SCALE = 10
"""Scales the tabular policy's logits, which must move further in training than other weights."""
NOISE_DIM, TRAINING_SAMPLES = 6, 32
"""The generator's noise dimension, and the embeddings sampled in each training step."""
CLUSTER_SAMPLES, MIN_COSINE, MIN_CLUSTER_SHARE = 2000, 0.9, 0.03
"""For clustering: the sample count, and a cluster's minimum cosine similarity and size."""


class DiscreteSelectivity(nn.Module):
    """A tabular policy for each latent, rewarded for raising it alone (Bengio et al., 2017)."""

    weight = 3.0

    def __init__(self, latents: int, actions: int) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(latents, actions))

    def forward(self, changes: Tensor, actions: Tensor, propensities: Tensor) -> Tensor:
        """Return the reward for [batch, latents] code changes, with their [batch] actions."""
        selectivity = changes / (changes.abs().sum(1, keepdim=True) + EPSILON)
        return _reward(LOGIT_SCALE * self.logits, selectivity, actions, propensities)

    def directions(self) -> Tensor:
        """Return the factors' [factors, latents] directions, which are the latent axes."""
        return torch.eye(len(self.logits))

    def greedy_actions(self, directions: Tensor) -> Tensor:
        """Return each factor's greedy action: the one that raises it."""
        return self.logits.argmax(1)


class ContinuousSelectivity(nn.Module):
    """One policy, conditioned on a sampled direction to move the code in (Thomas et al., 2017)."""

    weight = 1.0

    def __init__(self, latents: int, actions: int) -> None:
        super().__init__()
        self.generator = mlp(NOISE_DIM, 64, latents)
        self.policy = mlp(latents, 64, actions)

    def forward(self, changes: Tensor, actions: Tensor, propensities: Tensor) -> Tensor:
        """Return the reward for [batch, latents] code changes, with their [batch] actions."""
        embeddings = self._sample(TRAINING_SAMPLES)
        cosines = changes / (changes.norm(dim=1, keepdim=True) + EPSILON) @ embeddings.T
        selectivity = cosines / (cosines.abs().mean(1, keepdim=True) + EPSILON)
        return _reward(self.policy(embeddings.detach()), selectivity, actions, propensities)

    @torch.no_grad()
    def directions(self) -> Tensor:
        """Cluster sampled embeddings into [factors, latents] directions, merging opposites."""
        remaining = self._sample(CLUSTER_SAMPLES)
        centres: list[Tensor] = []
        min_size = MIN_CLUSTER_SHARE * len(remaining)
        while len(remaining):
            near = remaining @ remaining.T > MIN_COSINE
            cluster = remaining[near[near.sum(1).argmax()]]
            if centres and len(cluster) < min_size:
                break
            centres.append(F.normalize(cluster.mean(0), dim=0))
            remaining = remaining[(remaining @ centres[-1]).abs() <= MIN_COSINE]
        return torch.stack(centres)

    def greedy_actions(self, directions: Tensor) -> Tensor:
        """Return the greedy action for each of [factors, latents] directions."""
        logits: Tensor = self.policy(directions)
        return logits.argmax(1)

    def _sample(self, count: int) -> Tensor:
        """Sample unit embeddings and their negatives, so that each factor is learned both ways."""
        rng = None if self.training else torch.Generator().manual_seed(0)
        embeddings = F.normalize(
            self.generator(torch.randn(count, NOISE_DIM, generator=rng)), dim=1
        )
        return torch.cat([embeddings, -embeddings])


def _reward(logits: Tensor, selectivity: Tensor, actions: Tensor, propensities: Tensor) -> Tensor:
    """Return the importance-weighted selectivity, plus an entropy bonus.

    `logits` is [policies, actions], and `selectivity` is [batch, policies].
    """
    policies = logits.softmax(1)
    entropy = -(policies * logits.log_softmax(1)).sum(1).mean()
    return (
        policies.T[actions] / propensities[:, None] * selectivity
    ).mean() + ENTROPY_WEIGHT * entropy


SELECTIVITIES: dict[str, type[DiscreteSelectivity | ContinuousSelectivity]] = {
    "discrete": DiscreteSelectivity,
    "continuous": ContinuousSelectivity,
}
"""The class for each value of the `form` option."""
