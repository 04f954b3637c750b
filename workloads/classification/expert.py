"""An expert: a linear head on the gates' features and, where that pays, a tuned branch."""

from typing import Self

import torch
from torch import Tensor, nn

from workloads.base import Encoding, Json, SavedExpert, Weights
from workloads.classification.backbone import Backbone


class Branch(nn.Module):
    """A copy of the backbone's last blocks, with a head of its own."""

    def __init__(self, backbone: Backbone, blocks: nn.Sequential, head: nn.Linear) -> None:
        super().__init__()
        self.backbone = backbone
        self.blocks = blocks
        self.head = head
        # Always in evaluation mode: batch statistics from a few images do more harm than good.
        self.to(backbone.device).eval()

    @classmethod
    def load(cls, backbone: Backbone, saved: SavedExpert, depth: int | None = None) -> Self:
        """Given a greater depth, the blocks ahead of the saved ones are the backbone's."""
        own = {
            name.removeprefix("branch."): tensor
            for name, tensor in saved.weights.items()
            if name.startswith("branch.")
        }
        blocks = backbone.top(saved.details["depth"] if depth is None else depth)
        branch = cls(backbone, blocks, _head(own))
        branch.load_state_dict(branch.state_dict() | own)
        return branch

    def for_inference(self) -> Self:
        self.blocks.to(self.backbone.dtype)
        return self.requires_grad_(False)

    @property
    def depth(self) -> int:
        return len(self.blocks)

    def last(self, activations: Tensor) -> Tensor:
        """From the activations at this branch's joint to those of its last block."""
        device, dtype = self.backbone.device, self.backbone.dtype
        precision = next(self.blocks.parameters()).dtype
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            last: Tensor = self.blocks(activations.to(device, precision))
        return last

    def features(self, activations: Tensor) -> Tensor:
        return self.backbone.branch_features(self.last(activations))

    def forward(self, activations: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(activations))
        return logits


class Classifier(nn.Module):
    """Its logits are the head's, plus the branch's times the branch's `say`."""

    say: Tensor

    def __init__(
        self, classes: list[str], head: nn.Linear, branch: Branch | None = None, say: float = 0
    ) -> None:
        super().__init__()
        self.classes = classes
        self.head = head
        self.branch = branch
        self.register_buffer("say", torch.tensor(float(say)))

    @classmethod
    def load(cls, backbone: Backbone, saved: SavedExpert) -> Self:
        branch = Branch.load(backbone, saved).for_inference() if saved.details["depth"] else None
        return cls(
            saved.details["classes"], _head(saved.weights), branch, float(saved.weights["say"])
        )

    def save(self, **details: object) -> SavedExpert:
        weights = {name: tensor.cpu() for name, tensor in self.state_dict().items()}
        depth = self.branch.depth if self.branch else 0
        return SavedExpert(weights, {"depth": depth, "classes": self.classes, **details})

    @torch.no_grad()
    def answer(self, encoding: Encoding, rows: Tensor) -> list[Json]:
        logits = self.head(encoding.features[rows])
        if self.branch:
            logits += self.say * self.branch(encoding.state[-1 - self.branch.depth][rows]).cpu()
        best = logits.softmax(1).max(1)
        return [
            {"label": self.classes[index], "confidence": round(confidence, 4)}
            for index, confidence in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]


def _head(weights: Weights) -> nn.Linear:
    classes, width = weights["head.weight"].shape
    head = nn.Linear(width, classes)
    head.load_state_dict({"weight": weights["head.weight"], "bias": weights["head.bias"]})
    return head
