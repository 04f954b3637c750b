"""Sets up the gradient descent of an adapter: an expert's own, or its family's."""

import torch
from torch import Tensor, nn

from workloads.base import SavedExpert
from workloads.class_statistics import ClassStatistics
from workloads.classifier.adapters import Adapter, load_adapter
from workloads.classifier.backbone import Backbone
from workloads.classifier.branches import AdapterBranch
from workloads.classifier.cache import TaskCache
from workloads.classifier.depths import default_depth
from workloads.classifier.expert import adapted_head, frozen_head
from workloads.classifier.head import fit_head, scale, statistics_of
from workloads.classifier.tuning import Examples, Schedule, Teacher, Tuning, tuning_title
from workloads.discriminant import linear_layer

FAMILY_SCHEDULE = Schedule(epochs=3, lr=8e-4, head_lr=1e-3)
"""Gentler, since an adapter that fits one task closely serves the classes of others badly."""
FAMILY_EXAMPLES = (320, 640)
"""The fewest and the most examples that a task tunes its family's adapter on."""
EXTENSION_SCHEDULE = Schedule(epochs=6, lr=1.5e-3, head_lr=1e-3)
HEAD_MARGIN = 6.0
"""A class mean's logit at the start of training."""


class _TopHead(nn.Module):
    """A head that reads only the features of the backbone's top, so that every block is trained."""

    centre: Tensor

    def __init__(self, backbone: Backbone, statistics: ClassStatistics) -> None:
        super().__init__()
        top = statistics.leading(backbone.top_width)
        head = fit_head(top, backbone.statistics.model_copy(update={"feature_blocks": ()}))
        # Adam would otherwise move all the logits at once, along the features' large mean.
        self.register_buffer("centre", top.non_empty().means.mean(0))
        self.linear = linear_layer(HEAD_MARGIN * head.weight, torch.zeros(len(head.weight)))

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.linear(features[:, : len(self.centre)] - self.centre)
        return logits


def expert_schedule(backbone: Backbone, lr_scale: float = 1) -> Schedule:
    """Return the schedule of a task's own adapter."""
    return Schedule(backbone.expert_epochs, lr=lr_scale * 2e-3, head_lr=1e-3)


def expert_tuning(
    backbone: Backbone,
    cache: TaskCache,
    depth: int,
    start: Adapter,
    schedule: Schedule,
    teacher: Teacher | None = None,
) -> tuple[AdapterBranch, Tuning]:
    """Prepare to tune a task's own adapter. `start` is its parent's, or else empty."""
    features = cache.adapted_features(backbone, start)
    statistics = statistics_of(features, cache, backbone.statistics, cache.training)
    branch = AdapterBranch(backbone, depth, start, _TopHead(backbone, statistics))
    title = tuning_title(teacher, depth)
    return branch, Tuning(title, branch, cache, Examples.of(cache), schedule, teacher)


def teacher_branch(backbone: Backbone, parent: SavedExpert, depth: int) -> AdapterBranch:
    """Return the parent as LwF distils it. One with no adapter has only its frozen head."""
    head = frozen_head(parent.weights)
    if load_adapter(parent.weights):
        scale(head := adapted_head(backbone, parent.weights), HEAD_MARGIN)
    return AdapterBranch(backbone, depth, backbone.adapter_of(parent), head)


def extension_tuning(
    backbone: Backbone, cache: TaskCache, depth: int, old: SavedExpert, statistics: ClassStatistics
) -> tuple[AdapterBranch, Tuning]:
    """Prepare to tune an expert on new samples by LwF. `statistics` are of all of its classes."""
    teacher = Teacher(teacher_branch(backbone, old, depth), 1)
    branch = AdapterBranch(
        backbone, depth, load_adapter(old.weights), _TopHead(backbone, statistics)
    )
    title = tuning_title(teacher, depth)
    return branch, Tuning(title, branch, cache, Examples.of(cache), EXTENSION_SCHEDULE, teacher)


def family_tuning(
    backbone: Backbone, cache: TaskCache, start: Adapter
) -> tuple[AdapterBranch, Tuning]:
    """Prepare to tune a family's adapter on a new member's samples."""
    examples, placed = _family_examples(cache, backbone.pretext_transforms), backbone.place(start)
    batches = torch.arange(len(examples.rows)).split(backbone.batch_size)
    features = torch.cat(
        [backbone.features(examples.inputs(backbone, cache, b), placed) for b in batches]
    )
    head = _TopHead(
        backbone, ClassStatistics.of(features, examples.labels, backbone.statistics.rank)
    )
    branch = AdapterBranch(backbone, default_depth(len(backbone)), start, head)
    return branch, Tuning("tuning its family's adapter", branch, cache, examples, FAMILY_SCHEDULE)


def _family_examples(cache: TaskCache, transforms: int) -> Examples:
    """Draw a bounded number of training samples, evenly from the classes.

    Too few are topped up with pretext transforms of them, each of each class being a class of its
    own (Lee et al., 2020). On a few easy classes alone, an adapter learns nothing of use to others.
    """
    (fewest, most), (rows, _, labels) = FAMILY_EXAMPLES, Examples.of(cache)
    shuffled = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    rows, labels = rows[shuffled], labels[shuffled]
    places = torch.empty_like(rows)  # each sample's place among those of its class
    for label in labels.unique():
        places[labels == label] = torch.arange(int((labels == label).sum()))
    order = places.argsort(stable=True)[: max(most, len(cache.classes))]
    rows, labels, places = rows[order], labels[order], places[order]

    copies = torch.arange(min(transforms * len(rows), max(0, fewest - len(rows))))
    originals = copies % len(rows)
    numbers = 1 + (places[originals] + copies // len(rows)) % transforms
    new_labels = labels[originals] + len(cache.classes) * numbers
    return Examples(
        torch.cat([rows, rows[originals]]),
        torch.cat([torch.zeros_like(rows), numbers]),
        torch.cat([labels, new_labels]).unique(return_inverse=True)[1],
    )
