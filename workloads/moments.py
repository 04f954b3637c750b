"""The means and spread of grouped features, which gates and heads are both built on."""

from typing import NamedTuple

import torch
from torch import Tensor

from workloads.rows import Rows


class Moments(NamedTuple):
    means: Tensor
    """[groups that have a sample, width]"""
    covariance: Tensor
    """[width, width], of the samples round their own group's mean."""


def moments(features: Rows, groups: Tensor, mask: Tensor) -> Moments:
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
    """A matrix W such that x W has unit variance, once `ridge` is added to each variance of x."""
    identity = torch.eye(len(covariance))
    root = torch.linalg.cholesky(covariance + ridge * identity)
    inverse: Tensor = torch.linalg.solve_triangular(root, identity, upper=False)
    return inverse.T
