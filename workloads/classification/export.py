"""Joins the modules that serve one image task into a single one, which can be traced."""

import torch
from torch import Tensor, nn

from workloads.base import Exportable, SavedExpert, Weights
from workloads.classification.backbone import BackboneSettings, ImageBackbone, run_blocks
from workloads.classification.copies import load_classifier
from workloads.classifier.adapters import merge
from workloads.classifier.expert import Adapted
from workloads.reading.images import REDUCING_GAP


class _TaskModel(nn.Module):
    """A graph has no early exit, so the branch always runs, and is used only where it would be."""

    def __init__(self, backbone: ImageBackbone, saved: SavedExpert) -> None:
        super().__init__()
        self._backbone, self._expert = backbone, load_classifier(backbone, saved)
        self.blocks, self.head = backbone.blocks, self._expert.head
        if isinstance(branch := self._expert.branch, Adapted):
            self.merged, self.adapted_head = backbone.top(branch.depth), branch.head
            merge(branch.adapter, self.merged)
        else:
            self.tuned = branch

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        backbone, expert = self._backbone, self._expert
        activations = backbone.lower(pixels, 0)
        logits = self.head(features := backbone.gate_features(activations))
        if branch := expert.branch:
            lower = activations[: -branch.depth]
            if isinstance(branch, Adapted):
                further = branch.head(backbone.gate_features(run_blocks(lower, self.merged)))
            else:
                further = branch(lower)
            logits = expert.blend(logits, further).where(expert.is_unsure(logits)[:, None], logits)
        return features, logits.softmax(1)


def exportable(settings: BackboneSettings, weights: Weights, saved: SavedExpert) -> Exportable:
    """Build a task's model in float32, from resized pixels to features and probabilities."""
    side = settings.image_size
    preprocessing = {
        "size": side,
        "input": "uint8 RGB, [batch, size, size, 3]; the model normalises it",
        "orientation": "as EXIF says",
        "transparency": "over white",
        "resize": "to a square, without cropping",
        "resample": "bicubic",
        "reducing_gap": REDUCING_GAP,
    }
    model = _TaskModel(ImageBackbone(settings, weights, portable=True), saved)
    example = torch.zeros(2, side, side, 3, dtype=torch.uint8)
    return Exportable(model, "pixels", example, {"preprocessing": preprocessing})
