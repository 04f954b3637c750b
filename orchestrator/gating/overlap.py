"""Whether two linear gates hold the same class, judged from their class means.

Two means of one class, from n and m samples, differ by sampling noise alone: their squared distance
is about σ² (1/n + 1/m), where σ² is a sample's squared distance from the true mean. A distance over
that amount is called a *separation* here. It is about 1 for the same class, and more for two.
"""

import torch
from torch import Tensor

from orchestrator.gating.linear import TINY, leftover
from workloads.base import FOLDS, Weights

LEAST_RELIABILITY = 0.02
"""Above 0, so that the winner stays ahead."""


def class_size(gate: Weights) -> float:
    """The mean number of samples in a class. A gate does not keep each class's own."""
    return float(gate["samples"]) / len(gate["means"])


def sample_variance(gate: Weights) -> float:
    """σ², from the gate's held-out error, which also holds the noise of its means."""
    fitted_to = class_size(gate) * (FOLDS - 1) / FOLDS
    return max(TINY, float(gate["usual_error"] / gate["scale"])) / (1 + 1 / fitted_to)


def distances(gate: Weights, rows: Tensor) -> Tensor:
    """[rows, classes]: squared distances to the gate's class means, in the gate's own metric."""
    centre = gate["means"].mean(0)  # so that little is lost to rounding
    rows, means = rows - centre, gate["means"] - centre
    left, pulls = leftover(gate, rows), leftover(gate, means)
    squares = (rows * left).sum(1, keepdim=True) + (means * pulls).sum(1)
    return (squares - 2 * left @ means.T).clamp(min=TINY)


class Reliability:
    """How much of one task's lead over a rival is signal: 1 - 1 / separation, as in James-Stein.

    It is a factor on their log-odds, and depends on the class that an input is nearest to.
    """

    def __init__(self, winner: Weights, rival: Weights) -> None:
        noise = sample_variance(winner) * (1 / class_size(winner) + 1 / class_size(rival))
        separations = distances(winner, rival["means"]).amin(0) / noise
        self._of_classes = (1 - 1 / separations).clamp(min=LEAST_RELIABILITY).tolist()
        self._pulls = leftover(winner, winner["means"])
        self._offsets = (winner["means"] * self._pulls).sum(1)

    def __call__(self, features: Tensor) -> float:
        """For one input's [width] features."""
        nearest = int(torch.argmin(self._offsets - 2 * self._pulls @ features))
        return float(self._of_classes[nearest])
