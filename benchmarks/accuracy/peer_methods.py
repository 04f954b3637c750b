"""Other ways to learn a stream of classes with no old data, on given features.

Each takes the training and the test features, does the work that all of its settings share, and
returns a function from its settings to the [test samples, classes] scores.
"""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.accuracy.peer_features import Features

Scorer = Callable[..., Tensor]

RANPAC_WIDTH = 10_000
WIDTH = 5_000
"""Of the random features of KLDA and AnaCP."""
KLDA_MEMBERS = 5
ANACP_HEADS = 3
ANACP_REPLAYS = 100
"""The pseudo-samples that are drawn for each class."""


def nearest_class_mean(train: Features, test: Features) -> Scorer:
    from avalanche.models import NCMClassifier
    from avalanche.models.fecam import compute_means

    # As Avalanche's update plugin does: the unit mean of unit features.
    means = compute_means(F.normalize(train.x, dim=1), train.labels)
    classifier = NCMClassifier()
    classifier.update_class_means_dict({int(c): F.normalize(m, dim=0) for c, m in means.items()})
    return lambda: classifier(test.x)


def fecam(train: Features, test: Features) -> Scorer:
    from avalanche.models import FeCAMClassifier
    from avalanche.models.fecam import compute_covariance, compute_means

    def scores(shrink: float) -> Tensor:
        # Tukey's transform takes square roots, and these features can be negative.
        classifier = FeCAMClassifier(tukey=False, shrink1=shrink, shrink2=shrink)
        classifier.update_class_means_dict(compute_means(train.x, train.labels))
        covariances = classifier.apply_cov_transforms(compute_covariance(train.x, train.labels))
        classifier.update_class_cov_dict(covariances)
        return torch.as_tensor(classifier(test.x))

    return scores


def ranpac(train: Features, test: Features) -> Scorer:
    """RanPAC (McDonnell et al., 2023): ridge regression of the labels on H = relu(X W)."""
    projection = _random(train.x.shape[1], RANPAC_WIDTH, 0) / train.x.shape[1] ** 0.5
    regression, asked = _Ridge((train.x @ projection).relu()), (test.x @ projection).relu()
    return lambda ridge: asked @ regression.solve(F.one_hot(train.labels).float(), ridge)


def klda(train: Features, test: Features) -> Scorer:
    """KLDA (Momeni, Mazumder and Liu, 2025), as an ensemble.

    Each member is linear discriminant analysis on random Fourier features of an RBF kernel.
    """

    @cache
    def members(gamma: float) -> list[tuple[_Ridge, Tensor, Tensor]]:
        fitted = []
        for seed in range(KLDA_MEMBERS):
            frequencies = _random(train.x.shape[1], WIDTH, seed) * (2 * gamma) ** 0.5
            phases = 2 * torch.pi * torch.rand(WIDTH, generator=torch.Generator().manual_seed(seed))
            seen, asked = (
                (F.normalize(part.x, dim=1) @ frequencies + phases).cos() * (2 / WIDTH) ** 0.5
                for part in (train, test)
            )
            means = _class_means(seen, train.labels)
            fitted.append((_Ridge(seen - means[train.labels]), means, asked))
        return fitted

    def scores(gamma: float, ridge: float) -> Tensor:
        votes = []
        for scatter, means, asked in members(gamma):
            weights = len(train.x) * scatter.divide(means.T, ridge)
            votes.append((asked @ weights - (means * weights.T).sum(1) / 2).softmax(1))
        return torch.stack(votes).mean(0)

    return scores


def anacp(train: Features, test: Features) -> Scorer:
    """AnaCP (Momeni, Xiao and Liu, 2025).

    Ridge regressions take random features to class means that have been pushed apart. An extreme
    learning machine classifies their output, and is fitted to Gaussian pseudo-samples.
    """
    x, width = F.normalize(train.x, dim=1), train.x.shape[1]
    means = _class_means(x, train.labels)
    residuals = x - means[train.labels]
    variances, axes = torch.linalg.eigh(residuals.T @ residuals / len(x))
    deviations = (variances.clamp(min=0) + 1e-4).sqrt()
    targets = _repelled(means, axes / deviations @ axes.T)[train.labels]
    replayed = torch.arange(len(means)).repeat(ANACP_REPLAYS)
    replay = means[replayed] + _random(len(replayed), width, 0) * deviations @ axes.T
    inputs = torch.cat([replay, F.normalize(test.x, dim=1)])
    projections = [_random(width, WIDTH, 1 + head) for head in range(ANACP_HEADS + 1)]
    heads = [(_Ridge(F.gelu(x @ w)), F.gelu(inputs @ w)) for w in projections[:-1]]

    def scores(ridge: float) -> Tensor:
        outputs = [F.normalize(hidden @ fit.solve(targets, ridge), dim=1) for fit, hidden in heads]
        hidden = F.gelu(torch.stack(outputs).mean(0) @ projections[-1])
        seen, asked = hidden.tensor_split([len(replay)])
        return asked @ _Ridge(seen).solve(F.one_hot(replayed).float(), ridge)

    return scores


class _Ridge:
    """Ridge regression on [samples, width] inputs H, through the smaller of HᵀH and HHᵀ."""

    def __init__(self, inputs: Tensor) -> None:
        self._inputs, self._is_dual = inputs, len(inputs) < inputs.shape[1]
        self._gram = inputs @ inputs.T if self._is_dual else inputs.T @ inputs

    def solve(self, targets: Tensor, ridge: float) -> Tensor:
        """Return (HᵀH + λI)⁻¹HᵀY."""
        if self._is_dual:
            return self._inputs.T @ self._divide_by_gram(targets, ridge)
        return self._divide_by_gram(self._inputs.T @ targets, ridge)

    def divide(self, columns: Tensor, ridge: float) -> Tensor:
        """Return (HᵀH + λI)⁻¹C."""
        return (columns - self.solve(self._inputs @ columns, ridge)) / ridge

    def _divide_by_gram(self, columns: Tensor, ridge: float) -> Tensor:
        gram = self._gram.clone()
        gram.diagonal().add_(ridge)
        return torch.cholesky_solve(columns, torch.linalg.cholesky(gram))


def _repelled(means: Tensor, whitening: Tensor) -> Tensor:
    """Add 1 to each singular value of the whitened means, and map them as its authors do."""
    centre = means.mean(0)
    left, sizes, right = torch.linalg.svd((means - centre) @ whitening, full_matrices=False)
    return F.normalize(left * (sizes + 1) @ right @ whitening + centre, dim=1)


def _class_means(x: Tensor, labels: Tensor) -> Tensor:
    members = F.one_hot(labels).T.float()
    return members @ x / members.sum(1, keepdim=True)


def _random(rows: int, columns: int, seed: int) -> Tensor:
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))
