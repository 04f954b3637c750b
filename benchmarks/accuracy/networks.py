"""The paper's baselines as one kind of model: the whole backbone, with a head for each task."""

import copy
import math
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orchestrator.learning.trainer import TrainingLoop
from orchestrator.progress import silent
from workloads.batching import BATCH_SIZE
from workloads.classification.augmentations import random_crops
from workloads.classification.backbone import ImageBackbone
from workloads.classification.copies import CopiedBranch
from workloads.classification.features import global_pool
from workloads.classification.paper import EPOCHS, copy_schedule, pretrained_features
from workloads.classifier import tuning
from workloads.classifier.batch_size import BASE_BATCH
from workloads.classifier.cache import TaskCache
from workloads.classifier.head import calibrated_head, scale, validate_logits

IMAGENET = "ImageNet"
Caches = Mapping[str, TaskCache]


class Network(nn.Module):
    def __init__(self, backbone: ImageBackbone, imagenet_head: nn.Linear) -> None:
        super().__init__()
        self.backbone = backbone
        self.body = CopiedBranch(
            backbone, backbone.top(len(backbone)), copy.deepcopy(imagenet_head)
        )
        self.heads = nn.ModuleDict()

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """The logits of every head."""
        last = self.body.last_activation(images)
        features = self.backbone.branch_features(last)
        pretrained = self.body.head(global_pool(last, self.backbone.settings.prefix_tokens))
        return {IMAGENET: pretrained} | {task: head(features) for task, head in self.heads.items()}

    @torch.no_grad()
    def logits(self, task: str, cache: TaskCache, mask: Tensor) -> Tensor:
        batches = mask.nonzero()[:, 0].split(BATCH_SIZE)
        images = (self.backbone.normalise(cache.inputs[rows]) for rows in batches)
        return torch.cat([self(batch)[task].cpu() for batch in images])

    def score(self, caches: Caches) -> float:
        """Return the validation score, given the task."""
        return fmean(
            validate_logits(self.logits(t, c, c.validation), c).score for t, c in caches.items()
        )

    def trained_on(self, caches: Caches, lr_scale: float, lwf: bool = False) -> "Network":
        """A copy that has learned these tasks together, by the recipe that our experts follow."""
        student = copy.deepcopy(self, {id(self.backbone): self.backbone})
        for task, cache in caches.items():
            student.heads[task] = self._first_head(cache).to(self.backbone.device)
        TrainingLoop(silent).fit(_BaselineSpec(student, self if lwf else None, caches, lr_scale))
        for task, cache in caches.items():
            result = validate_logits(student.logits(task, cache, cache.validation), cache)
            scale(student.get_submodule(f"heads.{task}"), 1 / result.temperature)
        return student

    def _first_head(self, cache: TaskCache) -> nn.Linear:
        if not self.heads:
            return calibrated_head(pretrained_features(self.backbone, cache), cache)

        @torch.no_grad()
        def features(pixels: Tensor) -> Tensor:
            return self.body.features([self.backbone.normalise(pixels)])

        owner = float(next(self.body.parameters()).detach().double().sum()).hex().replace(".", "")
        return calibrated_head(cache.derived(f"features-{owner}", features), cache)


class _BaselineSpec(nn.Module):
    title = "training a baseline"
    epochs = patience = EPOCHS

    def __init__(
        self, student: Network, teacher: Network | None, caches: Caches, lr_scale: float
    ) -> None:
        super().__init__()
        self.student = student.requires_grad_(True)
        self._teach = torch.no_grad()(teacher.forward) if teacher else None
        self._caches = caches
        self._schedule = copy_schedule(student.backbone, len(student.backbone), lr_scale)
        self._samples = [
            (task, row) for task, cache in caches.items() for row in cache.training.nonzero()
        ]
        self.steps_per_epoch = math.ceil(len(self._samples) / BASE_BATCH)

    @property
    def objective(self) -> nn.Module:
        return self

    def parameter_groups(self) -> list[dict[str, Any]]:
        heads = list(self.student.heads.parameters())
        return [
            {"params": list(self.student.body.parameters()), "lr": self._schedule.lr},
            {"params": heads, "lr": self._schedule.head_lr},
        ]

    def batches(self, epoch: int, *_: int) -> Iterator[tuple[Tensor, list[tuple[str, Tensor]]]]:
        generator = torch.Generator().manual_seed(epoch)
        order = torch.randperm(len(self._samples), generator=generator)
        for indices in order.tensor_split(self.steps_per_epoch):
            samples = [self._samples[index] for index in indices]
            pixels = torch.cat([self._caches[task].inputs[row] for task, row in samples])
            yield random_crops(self.student.backbone.normalise(pixels), generator), samples

    def forward(self, batch: tuple[Tensor, list[tuple[str, Tensor]]]) -> dict[str, Tensor]:
        images, samples = batch
        logits = self.student(images)
        errors = [
            F.cross_entropy(
                logits[task][place, None],
                self._caches[task].labels[row].to(images.device),
                label_smoothing=tuning.LABEL_SMOOTHING,
            )
            for place, (task, row) in enumerate(samples)
        ]
        old = self._teach(images) if self._teach else {}
        distilled = {task: tuning.distillation_loss(logits[task], old[task]) for task in old}
        return {"new": torch.stack(errors).mean()} | distilled

    def validate(self) -> float:
        return self.student.score(self._caches)
