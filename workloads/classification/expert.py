"""An expert: a linear head on its own copy of the backbone's last blocks."""

from typing import Self

import torch
from torch import Tensor, nn

from workloads.base import Encoding, Json, SavedExpert
from workloads.classification.backbone import Backbone


class Classifier(nn.Module):
    def __init__(
        self, backbone: Backbone, blocks: nn.Sequential, head: nn.Linear, classes: list[str]
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.blocks = blocks
        self.head = head
        self.classes = classes
        # Always in evaluation mode: batch statistics from a few images do more harm than good.
        self.to(backbone.device).eval()

    @classmethod
    def load(cls, backbone: Backbone, saved: SavedExpert, depth: int | None = None) -> Self:
        """Given a greater depth, the blocks ahead of the saved ones are the backbone's."""
        classes, width = saved.weights["head.weight"].shape
        blocks = backbone.top(saved.details["depth"] if depth is None else depth)
        expert = cls(backbone, blocks, nn.Linear(width, classes), saved.details["classes"])
        expert.load_state_dict(expert.state_dict() | saved.weights)
        return expert

    def save(self, **details: object) -> SavedExpert:
        weights = {name: tensor.cpu() for name, tensor in self.state_dict().items()}
        return SavedExpert(weights, {"depth": self.depth, "classes": self.classes, **details})

    def for_inference(self) -> Self:
        self.blocks.to(self.backbone.dtype)
        return self.requires_grad_(False)

    @property
    def depth(self) -> int:
        return len(self.blocks)

    def features(self, activations: Tensor) -> Tensor:
        """From the activations at this expert's joint to the input of its head."""
        device, dtype = self.backbone.device, self.backbone.dtype
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            last = self.blocks(activations.to(device, self._precision()))
        return self.backbone.head_features(last)

    def forward(self, activations: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(activations))
        return logits

    @torch.no_grad()
    def answer(self, encoding: Encoding, rows: Tensor) -> list[Json]:
        best = self(encoding.state[-1 - self.depth][rows]).softmax(1).max(1)
        return [
            {"label": self.classes[index], "confidence": round(confidence, 4)}
            for index, confidence in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]

    def _precision(self) -> torch.dtype:
        return next(self.blocks.parameters(), self.head.weight).dtype
