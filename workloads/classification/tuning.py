"""Training a branch, by fine-tuning or by Learning without Forgetting."""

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
from workloads.classification.depths import FEW, share_of
from workloads.classification.expert import Branch
from workloads.classification.head import Verdict, judge

BATCH = 16
EPOCHS = 8
PATIENCE = 5
RELATIVE_RATE = 0.0023
HEAD_RATE_FACTOR = 3
LABEL_SMOOTHING = 0.1
DISTILLATION_TEMPERATURE = 2.0
CROP_AREA = (0.75**2, 1.0)
CROP_ASPECT = (0.86, 1.16)


def usual_rate(backbone: Backbone, depth: int) -> float:
    """Adam's steps do not grow with the weights, and one network's can be 16 times another's.

    The fewer the blocks that learn, the further each may move.
    """
    return RELATIVE_RATE * backbone.weight_scale() * len(backbone) / depth


def distillation_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """LwF's term: how far the softened outputs have moved from the frozen parent's."""
    t = DISTILLATION_TEMPERATURE
    student, teacher = (student / t).log_softmax(1), (teacher / t).log_softmax(1)
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True)


def random_crops(images: Tensor, generator: torch.Generator) -> Tensor:
    """Mild zooms and shifts. No flips or colour changes: a label may depend on either."""
    with torch.random.fork_rng(devices=[]):  # torchvision draws from the global generator
        torch.default_generator.manual_seed(int(torch.randint(1 << 62, (), generator=generator)))
        crop = RandomResizedCrop(images.shape[-1], CROP_AREA, CROP_ASPECT, antialias=False)
        return torch.stack([crop(image) for image in images])


class Objective(nn.Module):
    """The new task's loss. Given a teacher, its head stays on and is held to its old outputs."""

    def __init__(
        self, branch: Branch, weights: Tensor, teacher: Branch | None, distillation: float
    ) -> None:
        super().__init__()
        self.distillation = distillation
        self.branch = branch.requires_grad_(True)
        self.class_weights = weights.to(branch.backbone.device)
        self.old_head = copy.deepcopy(teacher.head).requires_grad_(True) if teacher else None
        self.teach = teacher.for_inference().forward if teacher else None

    def forward(self, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        activations, labels = batch
        features = self.branch.features(activations)
        errors = F.cross_entropy(
            self.branch.head(features), labels, reduction="none", label_smoothing=LABEL_SMOOTHING
        )
        terms = {"task": (errors * self.class_weights[labels]).mean()}
        if self.old_head and self.teach:
            terms["distillation"] = self.distillation * distillation_loss(
                self.old_head(features), self.teach(activations)
            )
        return terms


class Tuning:
    """The lesson that tunes a branch's blocks and head together."""

    def __init__(
        self, branch: Branch, cache: TaskCache, teacher: Branch | None, plan: Plan
    ) -> None:
        self._branch = branch
        self._cache = cache
        self._activations = cache.activations(branch.backbone, branch.depth)
        self.objective = Objective(
            branch, cache.class_weights(cache.training), teacher, plan.distillation
        )
        self._rate = plan.pace * usual_rate(branch.backbone, branch.depth)
        blocks = f"{branch.depth} blocks" if branch.depth > 1 else "the last block"
        self.title = f"{'LwF on' if teacher else 'fine-tuning'} {blocks}"
        self.epochs = EPOCHS
        # Weights left in mid-cycle are poor, so give up only if the plain head can take over.
        self.patience = PATIENCE if plan.open else EPOCHS
        self.steps_per_epoch = math.ceil(int(cache.training.sum()) / BATCH)

    def parameter_groups(self) -> list[dict[str, Any]]:
        heads = [self._branch.head, self.objective.old_head]
        return [
            {"params": list(self._branch.blocks.parameters()), "lr": self._rate},
            {
                "params": [p for head in heads if head for p in head.parameters()],
                "lr": HEAD_RATE_FACTOR * self._rate,
            },
        ]

    def batches(self, epoch: int, rank: int, workers: int) -> Iterator[tuple[Tensor, Tensor]]:
        backbone, depth = self._branch.backbone, self._branch.depth
        generator = torch.Generator().manual_seed(epoch)
        rows = self._cache.training.nonzero()[:, 0]
        shuffled = rows[torch.randperm(len(rows), generator=generator)]
        generator = torch.Generator().manual_seed(1000 * rank + epoch) if rank else generator
        for whole in shuffled.tensor_split(self.steps_per_epoch):
            # The batch is as large as one worker's would be, so that the same is learned.
            places = torch.arange(rank, workers * math.ceil(len(whole) / workers), workers)
            indices = whole[places % len(whole)]
            if depth <= share_of(len(backbone), FEW):
                # Crops would mean running the frozen blocks again, at several times the cost.
                activations = self._activations[indices]
            else:
                images = random_crops(backbone.normalise(self._cache.pixels[indices]), generator)
                activations = backbone.run(images, depth)[-1]
            yield activations, self._cache.labels[indices].to(backbone.device)

    def validate(self) -> float:
        return self.verdict().score

    @torch.no_grad()
    def verdict(self) -> Verdict:
        batches = self._cache.validation.nonzero()[:, 0].split(BATCH_SIZE)
        logits = torch.cat([self._branch(self._activations[rows]).cpu() for rows in batches])
        return judge(logits, self._cache)
