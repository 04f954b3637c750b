"""The class statistics that a linear gate holds, and distances in its metric.

A gate has class `means` [classes, width] and an `encoder` E [rank, width]. Its metric is
M = I - EᵀE, so the squared length rᵀMr of a residual r is that residual's reconstruction error.
"""

from torch import Tensor

from workloads.base import FOLDS, Weights

EPSILON = 1e-6


def apply_metric(gate: Weights, rows: Tensor) -> Tensor:
    """Return M r for each row r of [rows, width]: the part that the gate cannot reconstruct."""
    return rows - rows @ gate["encoder"].T @ gate["encoder"]


def distances_to_means(gate: Weights, rows: Tensor) -> Tensor:
    """Return the [rows, classes] squared distances to the class means, in the gate's metric."""
    centre = gate["means"].mean(0)  # so that little is lost to rounding
    rows, means = rows - centre, gate["means"] - centre
    projected_rows, projected_means = apply_metric(gate, rows), apply_metric(gate, means)
    squares = (rows * projected_rows).sum(1, keepdim=True) + (means * projected_means).sum(1)
    return (squares - 2 * projected_rows @ means.T).clamp(min=EPSILON)


def covariance_factor(gate: Weights, shrinkage: float) -> Tensor:
    """Recover D [rank, width] such that DᵀD is the task's within-class covariance, at that rank."""
    encoder = gate["encoder"]
    return encoder * (shrinkage / (1 - encoder.square().sum(1, keepdim=True))).sqrt()


def class_size(gate: Weights) -> float:
    """Return the mean number of samples in a class. A gate does not keep each class's own."""
    return float(gate["samples"]) / len(gate["means"])


def sample_variance(gate: Weights) -> float:
    """Estimate σ², the squared distance of a sample from its class's true mean.

    The held-out error is σ² (1 + 1/n), since it is measured from a mean of n samples. Likewise two
    means of one class, from n and m samples, are σ² (1/n + 1/m) apart by sampling alone.
    """
    n = class_size(gate) * (FOLDS - 1) / FOLDS
    return max(EPSILON, float(gate["usual_error"] / gate["scale"])) / (1 + 1 / n)
