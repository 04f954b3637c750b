"""What linear gates can tell about look-alike tasks from the statistics that they hold."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from orchestrator.gating.linear import LinearGates, spread
from workloads.base import Weights

RIDGE = 0.15
"""Added to every variance of a pooled covariance."""
AMPLE_SAMPLES = 300
"""A gate with this many has its full say in a pooled covariance."""

DRAWS = 512
UNMODELLED_ERROR = 0.25
"""The share of a gate's usual error that lies outside its code, where no draw can go."""
SHARPNESS = 8.0
"""How fast the chance of losing an input falls with the log of the ratio of errors."""


class SharedMetric:
    """One measure of likeness for a few neighbouring tasks.

    Each gate judges by its own covariance, whose noise is what decides between close rivals. Pooled
    over the neighbours, the covariance is better estimated and the same for all of them.
    """

    def __init__(self, neighbours: Sequence[Weights], shrinkage: float) -> None:
        says = torch.stack([gate["samples"] for gate in neighbours]).clamp(max=AMPLE_SAMPLES)
        rows = torch.cat(
            [
                spread(gate, shrinkage) * (say / says.sum()).sqrt()
                for gate, say in zip(neighbours, says, strict=True)
            ]
        )
        identity = torch.eye(rows.shape[1])
        root = torch.linalg.cholesky(rows.T @ rows + RIDGE * identity)
        self._whitening = torch.linalg.solve_triangular(root, identity, upper=False).T
        self._centre = torch.cat([gate["means"] for gate in neighbours]).mean(0)

    def directions(self, features: Tensor) -> Tensor:
        """Unit vectors, whose products are the likeness of an input and a class mean."""
        return F.normalize((features - self._centre) @ self._whitening, dim=1)


def share_taken(old: Weights, new: Weights, shrinkage: float) -> float:
    """About how many of an old task's inputs a new gate will reconstruct better than their own.

    The inputs are gone, so stand-ins are drawn from the old gate's means and covariance.
    """
    directions = spread(old, shrinkage)
    noise = torch.randn(DRAWS, len(directions), generator=torch.Generator().manual_seed(0))
    draws = old["means"][torch.arange(DRAWS) % len(old["means"])] + noise @ directions
    ratios = LinearGates([new]).errors(draws) / old["usual_error"] + UNMODELLED_ERROR
    return float((-SHARPNESS * ratios.log()).sigmoid().mean())
