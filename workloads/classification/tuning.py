"""Trains a branch, by fine-tuning or by Learning without Forgetting (Li and Hoiem, 2016)."""

import copy
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms.v2 import RandomResizedCrop

from workloads.base import Plan
from workloads.batching import BATCH_SIZE
from workloads.classification.backbone import Backbone
from workloads.classification.cache import TaskCache
from workloads.classification.depths import SHALLOW, depth_for
from workloads.classification.expert import Branch
from workloads.classification.head import ValidationResult, validate_logits

BATCH = 16
EPOCHS = 8
PATIENCE = 5
RELATIVE_LR = 0.0023
"""The learning rate for tuning all blocks, relative to the scale of the backbone's weights."""
HEAD_RATE_FACTOR = 3
LABEL_SMOOTHING = 0.1
DISTILLATION_TEMPERATURE = 2.0
CROP_AREA = (0.75**2, 1.0)
CROP_ASPECT = (0.86, 1.16)


def default_lr(backbone: Backbone, depth: int) -> float:
    """Return the default peak learning rate for a branch of this depth.

    It is proportional to the backbone's weights: Adam's step size ignores their scale, which
    differs up to 16-fold between networks. It is higher when fewer blocks are tuned.
    """
    return RELATIVE_LR * backbone.weight_scale() * len(backbone) / depth


def distillation_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Return the KL divergence between softened [batch, classes] logits (Hinton et al., 2015)."""
    t = DISTILLATION_TEMPERATURE
    student, teacher = (student / t).log_softmax(1), (teacher / t).log_softmax(1)
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True)


def random_crops(images: Tensor, generator: torch.Generator) -> Tensor:
    """Crop each of [batch, 3, side, side] images at random, and resize it back.

    There are no flips or colour changes, because a label may depend on either.
    """
    with torch.random.fork_rng(devices=[]):  # torchvision draws from the global generator
        torch.default_generator.manual_seed(int(torch.randint(1 << 62, (), generator=generator)))
        crop = RandomResizedCrop(images.shape[-1], CROP_AREA, CROP_ASPECT, antialias=False)
        return torch.stack([crop(image) for image in images])


class Objective(nn.Module):
    """Class-weighted cross-entropy, plus LwF's distillation loss if there is a teacher.

    For LwF, a copy of the teacher's head is trained on the student's features to match the teacher.
    """

    def __init__(
        self, branch: Branch, weights: Tensor, teacher: Branch | None, distillation: float
    ) -> None:
        super().__init__()
        self.distillation = distillation
        self.branch = branch.requires_grad_(True)
        self.class_weights = weights.to(branch.backbone.device)
        self.old_head = copy.deepcopy(teacher.head).requires_grad_(True) if teacher else None
        self.run_teacher = teacher.for_inference().forward if teacher else None

    def forward(self, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        """Return the loss terms for a batch of (activations at the branch point, labels)."""
        activations, labels = batch
        features = self.branch.features(activations)
        losses = F.cross_entropy(
            self.branch.head(features), labels, reduction="none", label_smoothing=LABEL_SMOOTHING
        )
        terms = {"task": (losses * self.class_weights[labels]).mean()}
        if self.old_head and self.run_teacher:
            terms["distillation"] = self.distillation * distillation_loss(
                self.old_head(features), self.run_teacher(activations)
            )
        return terms


class Tuning:
    """The TrainingSpec that tunes a branch's blocks and head together."""

    def __init__(
        self, branch: Branch, cache: TaskCache, teacher: Branch | None, plan: Plan
    ) -> None:
        self._branch = branch
        self._cache = cache
        self._activations = cache.activations(branch.backbone, branch.depth)
        self.objective = Objective(
            branch, cache.class_weights(cache.training), teacher, plan.distillation
        )
        self._lr = plan.lr_scale * default_lr(branch.backbone, branch.depth)
        blocks = f"{branch.depth} blocks" if branch.depth > 1 else "the last block"
        self.title = f"{'LwF on' if teacher else 'fine-tuning'} {blocks}"
        self.epochs = EPOCHS
        # Stopping in mid-schedule leaves poor weights, so allow it only if the probe is a fallback.
        self.patience = PATIENCE if plan.is_automatic else EPOCHS
        self.steps_per_epoch = math.ceil(int(cache.training.sum()) / BATCH)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return the blocks, and the heads at a higher learning rate."""
        heads = [self._branch.head, self.objective.old_head]
        return [
            {"params": list(self._branch.blocks.parameters()), "lr": self._lr},
            {
                "params": [p for head in heads if head for p in head.parameters()],
                "lr": HEAD_RATE_FACTOR * self._lr,
            },
        ]

    def batches(self, epoch: int, rank: int, workers: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield this worker's shard of each batch, as (activations, labels)."""
        backbone, depth = self._branch.backbone, self._branch.depth
        generator = torch.Generator().manual_seed(epoch)
        rows = self._cache.training.nonzero()[:, 0]
        shuffled = rows[torch.randperm(len(rows), generator=generator)]
        generator = torch.Generator().manual_seed(1000 * rank + epoch) if rank else generator
        for batch_rows in shuffled.tensor_split(self.steps_per_epoch):
            # Workers split each batch, so the global batch size is the same for any number of them.
            positions = torch.arange(rank, workers * math.ceil(len(batch_rows) / workers), workers)
            indices = batch_rows[positions % len(batch_rows)]
            if depth <= depth_for(len(backbone), SHALLOW):
                # Crops would mean running the frozen blocks again, at several times the cost.
                activations = self._activations[indices]
            else:
                images = random_crops(backbone.normalise(self._cache.pixels[indices]), generator)
                activations = backbone.run(images, depth)[-1]
            yield activations, self._cache.labels[indices].to(backbone.device)

    def validate(self) -> float:
        """Return the branch's validation score."""
        return self.evaluate().score

    @torch.no_grad()
    def evaluate(self) -> ValidationResult:
        """Run the branch on the validation samples, and measure its logits."""
        batches = self._cache.validation.nonzero()[:, 0].split(BATCH_SIZE)
        logits = torch.cat([self._branch(self._activations[rows]).cpu() for rows in batches])
        return validate_logits(logits, self._cache)
