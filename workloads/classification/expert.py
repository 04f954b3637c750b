"""A classification expert: a linear head on the gate features, and an optional tuned branch."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from workloads.base import Encoding, Json, SavedExpert, Weights
from workloads.batching import batched
from workloads.classification.backbone import Backbone
from workloads.classification.frozen import freeze

STORED_KEYS = {"logit_weights": "says", "early_exit_threshold": "sure"}
"""The keys of these buffers in a store, whose format is fixed."""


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
        """Load a saved expert's branch. A greater `depth` adds the backbone's blocks below it."""
        tuned = {
            name.removeprefix("branch."): tensor
            for name, tensor in saved.weights.items()
            if name.startswith("branch.")
        }
        blocks = backbone.top(saved.details["depth"] if depth is None else depth)
        branch = cls(backbone, blocks, _load_head(tuned))
        branch.load_state_dict(branch.state_dict() | tuned)
        return branch

    def for_inference(self) -> Self:
        """Freeze the branch in place. It cannot be trained or saved afterwards."""
        freeze(self.blocks, self.backbone.device, self.backbone.dtype)
        return self.requires_grad_(False)

    @property
    def depth(self) -> int:
        """The number of blocks."""
        return len(self.blocks)

    def run_blocks(self, activations: Tensor) -> Tensor:
        """Run the blocks on [batch, ...] activations from the backbone, at the branch point."""
        device, dtype = self.backbone.device, self.backbone.dtype
        precision = next(self.blocks.parameters()).dtype
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype != precision):
            last: Tensor = self.blocks(activations.to(device, precision))
        return last

    def features(self, activations: Tensor) -> Tensor:
        """Run the blocks, and pool their output into the head's [batch, width] input."""
        return self.backbone.branch_features(self.run_blocks(activations))

    def forward(self, activations: Tensor) -> Tensor:
        """Map the activations at the branch point to [batch, classes] logits."""
        logits: Tensor = self.head(self.features(activations))
        return logits


class Classifier(nn.Module):
    """An early-exit classifier: the branch runs only where the linear head is not confident.

    For those inputs, the result is a weighted sum of the head's logits and the branch's.
    """

    logit_weights: Tensor
    """[2]: the weights of the head's logits and of the branch's."""
    early_exit_threshold: Tensor
    """The confidence above which the head answers alone."""

    def __init__(
        self,
        classes: list[str],
        head: nn.Linear,
        branch: Branch | None = None,
        logit_weights: Sequence[float] = (1, 0),
        early_exit_threshold: float = 1,
    ) -> None:
        super().__init__()
        self.classes = classes
        self.head = head
        self.branch = branch
        self.register_buffer("logit_weights", torch.tensor(logit_weights, dtype=torch.float32))
        self.register_buffer(
            "early_exit_threshold", torch.tensor(early_exit_threshold, dtype=torch.float32)
        )

    @classmethod
    def load(cls, backbone: Backbone, saved: SavedExpert) -> Self:
        """Load a saved expert for inference."""
        weights = saved.weights
        branch = Branch.load(backbone, saved).for_inference() if saved.details["depth"] else None
        logit_weights = weights[STORED_KEYS["logit_weights"]].tolist()
        threshold = weights[STORED_KEYS["early_exit_threshold"]].item()
        return cls(
            saved.details["classes"],
            _load_head(weights),
            branch,
            logit_weights,
            threshold,
        )

    def save(self, **details: object) -> SavedExpert:
        """Convert to the stored form, with these extra details."""
        weights = {
            STORED_KEYS.get(name, name): tensor.cpu() for name, tensor in self.state_dict().items()
        }
        depth = self.branch.depth if self.branch else 0
        return SavedExpert(weights, {"depth": depth, "classes": self.classes, **details})

    @torch.inference_mode()
    def answer(self, encoding: Encoding, rows: Tensor) -> list[Json]:
        """Return the label and its confidence for each of `rows`, [some] indices into the batch."""
        logits = self.head(encoding.features[rows])
        if self.branch and (hard := logits.softmax(1).amax(1) <= self.early_exit_threshold).any():
            inputs = [encoding.state[row][-1 - self.branch.depth] for row in rows[hard].tolist()]
            branch_logits = torch.cat(
                [self.branch(torch.stack(batch)) for batch in batched(inputs)]
            )
            head_weight, branch_weight = self.logit_weights
            logits[hard] = head_weight * logits[hard] + branch_weight * branch_logits.cpu()
        best = logits.softmax(1).max(1)
        return [
            {"label": self.classes[index], "confidence": round(confidence, 4)}
            for index, confidence in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]


def _load_head(weights: Weights) -> nn.Linear:
    classes, width = weights["head.weight"].shape
    head = nn.Linear(width, classes)
    head.load_state_dict({"weight": weights["head.weight"], "bias": weights["head.bias"]})
    return head
