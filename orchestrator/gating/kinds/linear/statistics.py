"""The tensors of a linear gate, and distances in its metric.

A gate is stored as its task's class statistics. Its `encoder` E [rank, width] is derived from them.
Its metric is M = I - EᵀE, so the squared length rᵀMr of a residual r is its reconstruction error.
"""

from torch import Tensor

from workloads.base import FOLDS, Weights

EPSILON = 1e-6


def covariance_factor(gate: Weights) -> Tensor:
    """Return D [rank, width] such that DᵀD is the task's within-class covariance, at that rank."""
    return gate["factor"].float() / gate["counts"].sum().sqrt()


def encoder_of(gate: Weights, shrinkage: float) -> Tensor:
    """Scale each principal direction by √(s / (s + shrinkage)), where s is its variance."""
    if "encoder" in gate:
        return gate["encoder"]
    factor = covariance_factor(gate)
    return factor / (factor.square().sum(1, keepdim=True) + shrinkage).sqrt()


def reconstructed_variance(gate: Weights, shrinkage: float) -> float:
    """Return the part of its own samples' within-class variance that a gate reconstructs."""
    variances = covariance_factor(gate).square().sum(1)
    return float((variances.square() / (variances + shrinkage)).sum())


def training_error(gate: Weights, shrinkage: float) -> float:
    """Return the gate's mean unscaled error on its own samples, each from its own class mean."""
    variance = float(gate["squares"].sum() / gate["counts"].sum())
    return variance - reconstructed_variance(gate, shrinkage)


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


def sample_variance(gate: Weights) -> float:
    """Estimate σ², the squared distance of a sample from its class's true mean.

    The held-out error is σ² (1 + 1/n), since it is measured from a mean of n samples. Likewise two
    means of one class, from n and m samples, are σ² (1/n + 1/m) apart by sampling alone.
    """
    n = float(gate["counts"].mean()) * (FOLDS - 1) / FOLDS
    return max(EPSILON, float(gate["usual_error"] / gate["scale"])) / (1 + 1 / n)
