"""Experts that are whole tuned copies of an image backbone's last blocks."""

from typing import Self

import torch
from torch import Tensor, nn

from workloads.base import SavedExpert
from workloads.classification.backbone import ImageBackbone
from workloads.classification.frozen import freeze
from workloads.classifier.adapters import load_adapter
from workloads.classifier.branches import Branch
from workloads.classifier.depths import depth_of
from workloads.classifier.expert import Classifier
from workloads.discriminant import linear_layer


class CopiedBranch(Branch):
    """A copy of the blocks with every weight trainable: the paper's expert, and format 1's."""

    backbone: ImageBackbone
    blocks: nn.Sequential

    def __init__(self, backbone: ImageBackbone, blocks: nn.Sequential, head: nn.Module) -> None:
        super().__init__(backbone, len(blocks), blocks, head)

    @classmethod
    def load(cls, backbone: ImageBackbone, saved: SavedExpert, depth: int | None = None) -> Self:
        """Load a saved expert's branch. A greater `depth` adds the backbone's blocks below it."""
        head = linear_layer(saved.weights["branch.head.weight"], saved.weights["branch.head.bias"])
        return cls(backbone, backbone.tuned_top(saved, depth or saved.details["depth"]), head)

    def for_inference(self) -> Self:
        """Freeze the branch in place. It cannot be trained or saved afterwards."""
        freeze(self.blocks, self.backbone.device, self.backbone.dtype, self.backbone.is_packed)
        return self.requires_grad_(False)

    def last_activation(self, first: Tensor) -> Tensor:
        """Run the blocks on the [batch, ...] activation at the branch point."""
        device, dtype = self.backbone.device, self.backbone.dtype
        precision = next(self.blocks.parameters()).dtype
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype != precision):
            last: Tensor = self.blocks(first.to(device, precision))
        return last

    def features(self, lower: list[Tensor]) -> Tensor:
        """Return features of the last block alone."""
        return self.backbone.branch_features(self.last_activation(lower[-1]))


def load_classifier(backbone: ImageBackbone, saved: SavedExpert) -> Classifier:
    """Load any image expert for inference, whether it has an adapter, a tuned copy or neither."""
    is_copy = depth_of(saved) and not load_adapter(saved.weights)
    tuned = CopiedBranch.load(backbone, saved).for_inference() if is_copy else None
    return Classifier.load(backbone, saved, tuned)
