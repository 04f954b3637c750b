"""An expert: a linear head on the gates' features and, where that pays, a tuned branch."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from workloads.base import Encoding, Json, SavedExpert, Weights
from workloads.batching import batched
from workloads.classification.backbone import Backbone
from workloads.classification.frozen import freeze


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
        freeze(self.blocks, self.backbone.device, self.backbone.dtype)
        return self.requires_grad_(False)

    @property
    def depth(self) -> int:
        return len(self.blocks)

    def last(self, activations: Tensor) -> Tensor:
        """From the activations at this branch's joint to those of its last block."""
        device, dtype = self.backbone.device, self.backbone.dtype
        precision = next(self.blocks.parameters()).dtype
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype != precision):
            last: Tensor = self.blocks(activations.to(device, precision))
        return last

    def features(self, activations: Tensor) -> Tensor:
        return self.backbone.branch_features(self.last(activations))

    def forward(self, activations: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(activations))
        return logits


class Classifier(nn.Module):
    """The head answers alone when it is sure. Otherwise its logits and the branch's are summed."""

    says: Tensor
    """The factors on the head's logits and on the branch's, in that sum."""
    sure: Tensor
    """The confidence above which the head answers alone."""

    def __init__(
        self,
        classes: list[str],
        head: nn.Linear,
        branch: Branch | None = None,
        says: Sequence[float] = (1, 0),
        sure: float = 1,
    ) -> None:
        super().__init__()
        self.classes = classes
        self.head = head
        self.branch = branch
        self.register_buffer("says", torch.tensor(says, dtype=torch.float32))
        self.register_buffer("sure", torch.tensor(sure, dtype=torch.float32))

    @classmethod
    def load(cls, backbone: Backbone, saved: SavedExpert) -> Self:
        weights = saved.weights
        branch = Branch.load(backbone, saved).for_inference() if saved.details["depth"] else None
        says, sure = weights["says"].tolist(), weights["sure"].item()
        return cls(saved.details["classes"], _head(weights), branch, says, sure)

    def save(self, **details: object) -> SavedExpert:
        weights = {name: tensor.cpu() for name, tensor in self.state_dict().items()}
        depth = self.branch.depth if self.branch else 0
        return SavedExpert(weights, {"depth": depth, "classes": self.classes, **details})

    @torch.inference_mode()
    def answer(self, encoding: Encoding, rows: Tensor) -> list[Json]:
        logits = self.head(encoding.features[rows])
        if self.branch and (unsure := logits.softmax(1).amax(1) <= self.sure).any():
            joints = [encoding.state[row][-1 - self.branch.depth] for row in rows[unsure].tolist()]
            second = torch.cat([self.branch(torch.stack(batch)) for batch in batched(joints)]).cpu()
            logits[unsure] = self.says[0] * logits[unsure] + self.says[1] * second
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
