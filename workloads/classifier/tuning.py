"""Trains a branch, by fine-tuning or by Learning without Forgetting (Li and Hoiem, 2016)."""

import copy
import logging
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workloads.base import FitResult, Trainer
from workloads.batching import BATCH_SIZE, batched
from workloads.classifier.backbone import Backbone
from workloads.classifier.batch_size import BASE_BATCH, device_batch, global_batch, rate_factor
from workloads.classifier.branches import Branch
from workloads.classifier.cache import TaskCache
from workloads.classifier.head import ValidationResult, validate_logits
from workloads.parallel import cores_for

log = logging.getLogger(__name__)

LABEL_SMOOTHING = 0.1
DISTILLATION_TEMPERATURE = 2.0
LENGTH_GROUP = 16


class Schedule(NamedTuple):
    """How long and how fast a branch is trained."""

    epochs: int
    lr: float
    head_lr: float
    patience: int | None = None
    """As in TrainingSpec."""


class Examples(NamedTuple):
    """The samples to train on. Each field has one element for each."""

    rows: Tensor
    """Indices into the cache."""
    transforms: Tensor
    """The number of the pretext transform to apply, or 0."""
    labels: Tensor

    @classmethod
    def of(cls, cache: TaskCache) -> Self:
        """Return all of a task's training samples, as they are."""
        rows = cache.training.nonzero()[:, 0]
        return cls(rows, torch.zeros_like(rows), cache.labels[rows])

    def inputs(self, backbone: Backbone, cache: TaskCache, indices: Tensor) -> Tensor:
        """Read some of the examples, as a batch of the backbone's inputs."""
        read, numbers = cache.inputs[self.rows[indices]], self.transforms[indices].tolist()
        return torch.stack(list(map(backbone.transform, read, numbers)))


class Teacher(NamedTuple):
    """The frozen parent that LwF distils."""

    branch: Branch
    weight: float
    """Of the distillation loss."""


def distillation_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Return the KL divergence between softened [batch, classes] logits (Hinton et al., 2015)."""
    t = DISTILLATION_TEMPERATURE
    student, teacher = (student / t).log_softmax(1), (teacher / t).log_softmax(1)
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True)


def grouped_by_length(
    batches: list[Tensor], lengths: Tensor, generator: torch.Generator
) -> list[Tensor]:
    """Deal the examples of a few batches at a time again by length, to save padding."""
    dealt: list[Tensor] = []
    for group in batched(batches, LENGTH_GROUP):
        indices = torch.cat(group)
        dealt += indices[lengths[indices].argsort(stable=True)].tensor_split(len(group))
    return [dealt[index] for index in torch.randperm(len(dealt), generator=generator)]


class Objective(nn.Module):
    """Class-balanced cross-entropy, plus LwF's distillation loss if there is a teacher.

    For LwF, a copy of the teacher's head is trained on the student's features to match the teacher.
    """

    def __init__(self, branch: Branch, labels: Tensor, teacher: Teacher | None) -> None:
        super().__init__()
        self.branch = branch.requires_grad_(True)
        counts = labels.bincount().to(branch.backbone.device)
        self._class_weights = len(labels) / (counts * counts.count_nonzero())
        self._teacher = teacher
        self.old_head = teacher and copy.deepcopy(teacher.branch.head).requires_grad_(True)

    def forward(self, batch: tuple[list[Tensor], Tensor]) -> dict[str, Tensor]:
        """Return the loss terms for a batch of (the branch's input, labels)."""
        lower, labels = batch
        features = self.branch.features(lower)
        losses = F.cross_entropy(
            self.branch.head(features), labels, reduction="none", label_smoothing=LABEL_SMOOTHING
        )
        terms = {"task": (losses * self._class_weights[labels]).mean()}
        if self._teacher and self.old_head:
            with torch.no_grad():
                targets = self._teacher.branch(lower)
            loss = distillation_loss(self.old_head(features), targets)
            terms["distillation"] = self._teacher.weight * loss
        return terms


class Tuning:
    """The TrainingSpec that tunes a branch's blocks and head together."""

    def __init__(
        self,
        title: str,
        branch: Branch,
        cache: TaskCache,
        examples: Examples,
        schedule: Schedule,
        teacher: Teacher | None = None,
    ) -> None:
        self._branch, self._cache, self._examples, self._schedule = (
            branch,
            cache,
            examples,
            schedule,
        )
        self.objective = Objective(branch, examples.labels, teacher)
        self.title, self.epochs, self.patience = title, schedule.epochs, schedule.patience
        self.batch, self._lengths = BASE_BATCH, branch.backbone.lengths(cache.inputs, examples.rows)

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches that cover the examples."""
        return math.ceil(len(self._examples.rows) / self.batch)

    def run(self, trainer: Trainer) -> FitResult:
        """Size the batch to the data and the trainer's workers, and train."""

        def forward(size: int) -> object:
            longest = 0 if self._lengths is None else int(self._lengths.argmax())
            return self.objective(self._batch(torch.full((size,), longest), torch.Generator()))

        each = trainer.broadcast(device_batch(self._branch.backbone.device, forward))
        self.batch = global_batch(len(self._examples.rows), trainer.workers * each)
        log.info("%s, in batches of %d", self.title, self.batch)
        return trainer.fit(self)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return the blocks and the heads, each with their own learning rate."""
        heads, factor = [self._branch.head, self.objective.old_head], rate_factor(self.batch)
        return [
            {"params": list(self._branch.blocks.parameters()), "lr": factor * self._schedule.lr},
            {
                "params": [p for head in heads if head for p in head.parameters()],
                "lr": factor * self._schedule.head_lr,
            },
        ]

    def batches(self, epoch: int, rank: int, workers: int) -> Iterator[tuple[list[Tensor], Tensor]]:
        """Yield this worker's shard of each batch, as (the branch's input, labels)."""
        generator = torch.Generator().manual_seed(epoch)
        shuffled = torch.randperm(len(self._examples.rows), generator=generator)
        batches = list(shuffled.tensor_split(self.steps_per_epoch))
        if self._lengths is not None:
            batches = grouped_by_length(batches, self._lengths, generator)
        generator = torch.Generator().manual_seed(1000 * rank + epoch) if rank else generator
        for batch in batches:
            positions = torch.arange(rank, workers * math.ceil(len(batch) / workers), workers)
            yield self._batch(batch[positions % len(batch)], generator)

    def _batch(self, indices: Tensor, generator: torch.Generator) -> tuple[list[Tensor], Tensor]:
        backbone, examples = self._branch.backbone, self._examples
        inputs = examples.inputs(backbone, self._cache, indices)
        labels = examples.labels[indices].to(backbone.device, non_blocking=True)
        return backbone.lower(inputs, self._branch.depth, generator), labels

    def split(self, batch: tuple[list[Tensor], Tensor]) -> list[tuple[Any, float]]:
        """Split a batch evenly among the cores, if it is large enough for that to be faster."""
        lower, labels = batch
        count = cores_for(len(labels), self._branch.backbone.device)
        parts = zip(*(each.tensor_split(count) for each in [*lower, labels]), strict=True)
        return [((inputs, own), len(own) / len(labels)) for *inputs, own in parts]

    def validate(self) -> float:
        """Return the branch's validation score."""
        return self.evaluate().score

    @torch.no_grad()
    def evaluate(self) -> ValidationResult:
        """Run the branch on the validation samples, and measure its logits for the real classes."""
        branch, cache, logits = self._branch, self._cache, []
        for rows in cache.validation.nonzero()[:, 0].split(BATCH_SIZE):
            lower = branch.backbone.lower(cache.inputs[rows], branch.depth)
            logits.append(branch(lower)[:, : len(cache.classes)].cpu())
        return validate_logits(torch.cat(logits), cache)


def tuning_title(teacher: Teacher | None, depth: int) -> str:
    """Name the tuning of an expert's own branch."""
    blocks = f"{depth} blocks" if depth > 1 else "the last block"
    return f"{'LwF on' if teacher else 'fine-tuning'} {blocks}"
