"""Other ways to learn a stream on the same frozen backbone, each tuned on validation data."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.accuracy.streams import Pairs, Stream, cached
from orchestrator.progress import Progress, begin
from workloads.classification.backbone import Backbone


@dataclass(frozen=True)
class Features:
    """Samples in task order. Labels number the classes of the whole stream, in that order too."""

    views: dict[str, Tensor]
    labels: Tensor
    tasks: Tensor
    validation: Tensor

    def __getitem__(self, mask: Tensor) -> "Features":
        views = {name: view[mask] for name, view in self.views.items()}
        return Features(views, self.labels[mask], self.tasks[mask], self.validation[mask])


Method = Callable[..., Iterator[Tensor]]
"""(train, test, view, stages, **settings) gives the predicted labels after each stage's task."""


def nearest_class_mean(
    train: Features, test: Features, view: str, stages: list[int]
) -> Iterator[Tensor]:
    from avalanche.models import NCMClassifier
    from avalanche.models.fecam import compute_means

    # As Avalanche's update plugin does: the unit mean of unit features.
    means = compute_means(F.normalize(train.views[view], dim=1), train.labels)
    classifier = NCMClassifier()
    classifier.update_class_means_dict({int(c): F.normalize(m, dim=0) for c, m in means.items()})
    return _among_seen(classifier(test.views[view]), train, stages)


def fecam(
    train: Features, test: Features, view: str, stages: list[int], shrink: float
) -> Iterator[Tensor]:
    from avalanche.models import FeCAMClassifier
    from avalanche.models.fecam import compute_covariance, compute_means

    # Tukey's transform takes square roots, and these features can be negative.
    classifier = FeCAMClassifier(tukey=False, shrink1=shrink, shrink2=shrink)
    x = train.views[view]
    classifier.update_class_means_dict(compute_means(x, train.labels))
    covariances = classifier.apply_cov_transforms(compute_covariance(x, train.labels))
    classifier.update_class_cov_dict(covariances)
    return _among_seen(classifier(test.views[view]), train, stages)


def ranpac(
    train: Features, test: Features, view: str, stages: list[int], width: int, ridge: float
) -> Iterator[Tensor]:
    """RanPAC's frozen form (McDonnell et al., 2023): ridge regression on H = relu(X W).

    Its solution (HᵀH + λI)⁻¹HᵀY equals Hᵀ(HHᵀ + λI)⁻¹Y, which is cheaper on these few samples.
    """
    inputs = train.views[view].shape[1]
    projection = torch.randn(inputs, width, generator=torch.Generator().manual_seed(0))
    seen, asked = ((part.views[view] @ projection / inputs**0.5).relu() for part in (train, test))
    gram = seen @ seen.T
    gram.diagonal().add_(ridge)
    root = torch.linalg.cholesky(gram)  # its leading corner is that of each earlier stage
    for stage in stages:
        count = int((train.tasks <= stage).sum())
        targets = F.one_hot(train.labels[:count]).float()
        weights = seen[:count].T @ torch.cholesky_solve(targets, root[:count, :count])
        yield (asked @ weights).argmax(1)


VIEWS = ("class token", "last block's", "gate's")
METHODS: dict[str, tuple[Method, dict[str, Any]]] = {
    "Avalanche's nearest class mean": (nearest_class_mean, {"view": VIEWS}),
    # It inverts a full covariance for each class, which takes minutes on the wider views.
    "Avalanche's FeCAM": (fecam, {"view": VIEWS[:1], "shrink": (0.3, 1.0, 3.0)}),
    "RanPAC, frozen": (
        ranpac,
        {"view": VIEWS, "width": (10_000,), "ridge": (100, 300, 1000, 3000)},
    ),
}


def run_peers(
    stream: Stream, backbone: Backbone, progress: Progress
) -> Iterator[tuple[str, dict[str, Any], list[list[float]]]]:
    """Each method's name, its best settings, and its accuracy on each task after each task.

    The settings are chosen with the whole stream's validation data in hand, which favours them.
    """
    begin(progress, "extracting the peers' features")
    classes = [task.classes for task in stream.values()]
    train = _extract([task.train for task in stream.values()], classes, backbone)
    test = _extract([task.test for task in stream.values()], classes, backbone)
    fitting, validation = train[~train.validation], train[train.validation]
    stages = list(range(len(stream)))
    for name, (method, grid) in METHODS.items():
        begin(progress, name)
        options = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
        scores = [
            sum(_accuracies(next(method(fitting, validation, stages=stages[-1:], **o)), validation))
            for o in options
        ]
        best = options[scores.index(max(scores))]
        predictions = enumerate(method(train, test, stages=stages, **best))
        yield name, best, [_accuracies(labels, test)[: stage + 1] for stage, labels in predictions]


def _among_seen(scores: Tensor, train: Features, stages: list[int]) -> Iterator[Tensor]:
    """For methods whose score for a class does not depend on the other classes."""
    for stage in stages:
        yield scores[:, : train.labels[train.tasks <= stage].max() + 1].argmax(1)


def _accuracies(predicted: Tensor, truth: Features) -> list[float]:
    right = truth.tasks.bincount((predicted == truth.labels).double())
    return (right / truth.tasks.bincount()).tolist()


def _extract(tasks: list[Pairs], classes: list[list[str]], backbone: Backbone) -> Features:
    """Extract features through our own cache, for the same pixels and validation samples."""
    heads, gates, labels, validation = [], [], [], []
    first = 0
    for pairs, names in zip(tasks, classes, strict=True):
        with tempfile.TemporaryDirectory() as folder:
            cache = cached(pairs, Path(folder), backbone)
            rows = torch.arange(len(pairs))
            heads.append(cache.branch_features[rows])
            gates.append(cache.gate_features[rows])
        labels.append(first + torch.tensor([names.index(label) for _, label in pairs]))
        validation.append(cache.validation)
        first += len(names)
    head = torch.cat(heads)
    views = dict(zip(VIEWS, (head.chunk(2, 1)[0], head, torch.cat(gates)), strict=True))
    owners = torch.repeat_interleave(torch.tensor(list(map(len, tasks))))
    return Features(views, torch.cat(labels), owners, torch.cat(validation))
