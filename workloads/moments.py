"""Class means, pooled covariance and whitening, for the gates and the classification heads."""

from typing import NamedTuple

import torch
from torch import Tensor

from workloads.rows import Rows


class Moments(NamedTuple):
    """The statistics of linear discriminant analysis."""

    means: Tensor
    """[non-empty groups, width]"""
    covariance: Tensor
    """[width, width]: the pooled within-group covariance."""


def moments(features: Rows, groups: Tensor, mask: Tensor) -> Moments:
    """Compute the Moments of the [samples, width] features that a [samples] mask selects.

    `groups` holds each sample's group index. The features are read from disk in two passes.
    """
    counts = groups[mask].bincount()
    means = torch.zeros(len(counts), features.width)
    for rows, chunk in features.chunks(mask):
        means.index_add_(0, groups[rows], chunk / counts[groups[rows], None])
    covariance = torch.zeros(features.width, features.width)
    for rows, chunk in features.chunks(mask):
        residuals = chunk - means[groups[rows]]
        covariance.addmm_(residuals.T, residuals, alpha=1 / int(counts.sum()))
    return Moments(means[counts > 0], covariance)


def whitening(covariance: Tensor, ridge: float) -> Tensor:
    """Return the [width, width] Cholesky whitening matrix W of `covariance + ridge * I`.

    If x has that covariance, `x @ W` has the identity.
    """
    identity = torch.eye(len(covariance))
    root = torch.linalg.cholesky(covariance + ridge * identity)
    inverse: Tensor = torch.linalg.solve_triangular(root, identity, upper=False)
    return inverse.T
