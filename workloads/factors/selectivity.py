"""The two forms of the objective that turns the latent axes onto the controllable factors.

Each maps a batch of changes in the code to a reward. A logged action is weighed by the policy's
chance of it over the log's, so no policy has to act.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workloads.factors.autoencoder import perceptron

EPSILON = 0.01
ENTROPY = 0.05
TABLE_PACE = 10
"""A factor on the policy table's logits, which have further to go than any other weight."""
NOISE, DRAWS = 6, 32
READ_DRAWS, ALIKE, LEAST_SHARE = 2000, 0.9, 0.03


class Discrete(nn.Module):
    """A policy for each latent, rewarded for raising it and no other."""

    weight = 3.0

    def __init__(self, latents: int, actions: int) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(latents, actions))

    def forward(self, changes: Tensor, actions: Tensor, chances: Tensor) -> Tensor:
        selectivity = changes / (changes.abs().sum(1, keepdim=True) + EPSILON)
        return _reward(TABLE_PACE * self.logits, selectivity, actions, chances)

    def directions(self) -> Tensor:
        return torch.eye(len(self.logits))

    def favourites(self, directions: Tensor) -> Tensor:
        """The action that raises each factor."""
        return self.logits.argmax(1)


class Continuous(nn.Module):
    """One policy, told a direction to move the code in by an embedding that is drawn at random."""

    weight = 1.0

    def __init__(self, latents: int, actions: int) -> None:
        super().__init__()
        self.generator = perceptron(NOISE, 64, latents)
        self.policy = perceptron(latents, 64, actions)

    def forward(self, changes: Tensor, actions: Tensor, chances: Tensor) -> Tensor:
        embeddings = self._draw(DRAWS)
        cosines = changes / (changes.norm(dim=1, keepdim=True) + EPSILON) @ embeddings.T
        selectivity = cosines / (cosines.abs().mean(1, keepdim=True) + EPSILON)
        return _reward(self.policy(embeddings.detach()), selectivity, actions, chances)

    @torch.no_grad()
    def directions(self) -> Tensor:
        """[factors, latents]: where the embeddings gather, with opposite groups as one."""
        left = self._draw(READ_DRAWS)
        found: list[Tensor] = []
        least = LEAST_SHARE * len(left)
        while len(left):
            near = left @ left.T > ALIKE
            group = left[near[near.sum(1).argmax()]]
            if found and len(group) < least:
                break
            found.append(F.normalize(group.mean(0), dim=0))
            left = left[(left @ found[-1]).abs() <= ALIKE]
        return torch.stack(found)

    def favourites(self, directions: Tensor) -> Tensor:
        logits: Tensor = self.policy(directions)
        return logits.argmax(1)

    def _draw(self, count: int) -> Tensor:
        """With their negatives, or only one way along each factor would be learned."""
        fixed = None if self.training else torch.Generator().manual_seed(0)
        drawn = F.normalize(self.generator(torch.randn(count, NOISE, generator=fixed)), dim=1)
        return torch.cat([drawn, -drawn])


def _reward(logits: Tensor, selectivity: Tensor, actions: Tensor, chances: Tensor) -> Tensor:
    """From [policies, actions] logits and [batch, policies] selectivities."""
    policies = logits.softmax(1)
    entropy = -(policies * logits.log_softmax(1)).sum(1).mean()
    return (policies.T[actions] / chances[:, None] * selectivity).mean() + ENTROPY * entropy


FORMS: dict[str, type[Discrete | Continuous]] = {"discrete": Discrete, "continuous": Continuous}
