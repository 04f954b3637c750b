"""The trainable forms of an expert's upper blocks: an adapter, or a whole tuned copy."""

from abc import ABC, abstractmethod
from typing import Self

import torch
from torch import Tensor, nn

from workloads.base import SavedExpert
from workloads.classification.adapters import (
    Adapter,
    Segment,
    applying,
    make_adaptable,
    new_adapter,
)
from workloads.classification.backbone import Backbone, run_blocks
from workloads.classification.frozen import freeze
from workloads.discriminant import linear_layer


class Branch(nn.Module, ABC):
    """The backbone's last `depth` blocks, changed in some way, with a head.

    Its input is the result of `Backbone.run` for that depth.
    """

    def __init__(self, backbone: Backbone, depth: int, blocks: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.depth = backbone, depth
        self.blocks = blocks
        self.head = head
        # Always in evaluation mode: batch statistics from a few images do more harm than good.
        self.to(backbone.device).eval()

    @abstractmethod
    def features(self, lower: list[Tensor]) -> Tensor:
        """Run the blocks, and pool their output into the head's [batch, width] input."""

    def forward(self, lower: list[Tensor]) -> Tensor:
        """Return the [batch, classes] logits."""
        logits: Tensor = self.head(self.features(lower))
        return logits


class AdapterBranch(Branch):
    """Frozen blocks with a trainable adapter. For inference, the backbone applies the adapter."""

    blocks: nn.ParameterList

    def __init__(self, backbone: Backbone, depth: int, start: Adapter, head: nn.Module) -> None:
        """The layers that `start` lacks begin unchanged."""
        frozen = make_adaptable(backbone.top(depth).to(backbone.device, backbone.dtype))
        fresh = new_adapter(frozen, backbone.run(backbone.example(), depth)[-1])
        factors = [start.get(name, factor).clone() for name, factor in fresh.items()]
        super().__init__(backbone, depth, nn.ParameterList(factors), head)
        self._names = list(fresh)
        self._frozen = list(frozen)  # in a list, so never trained or saved

    def features(self, lower: list[Tensor]) -> Tensor:
        """Return the same features as the gates read, but adapted."""
        adapter = self.backbone.place(dict(zip(self._names, self.blocks, strict=True)))
        with applying([Segment(adapter, len(lower[-1]))]):
            return self.backbone.gate_features(run_blocks(lower, self._frozen))

    def adapter(self) -> Adapter:
        """Return the adapter as it is now, on the CPU, rounded as the store will keep it."""
        factors = (factor.detach().cpu().half().float() for factor in self.blocks)
        return dict(zip(self._names, factors, strict=True))


class CopiedBranch(Branch):
    """A copy of the blocks with every weight trainable: the paper's expert, and format 1's."""

    blocks: nn.Sequential

    def __init__(self, backbone: Backbone, blocks: nn.Sequential, head: nn.Module) -> None:
        super().__init__(backbone, len(blocks), blocks, head)

    @classmethod
    def load(cls, backbone: Backbone, saved: SavedExpert, depth: int | None = None) -> Self:
        """Load a saved expert's branch. A greater `depth` adds the backbone's blocks below it."""
        tuned = {
            name.removeprefix("branch."): tensor
            for name, tensor in saved.weights.items()
            if name.startswith("branch.")
        }
        blocks = backbone.top(saved.details["depth"] if depth is None else depth)
        branch = cls(backbone, blocks, linear_layer(tuned["head.weight"], tuned["head.bias"]))
        branch.load_state_dict(branch.state_dict() | tuned)
        return branch

    def for_inference(self) -> Self:
        """Freeze the branch in place. It cannot be trained or saved afterwards."""
        freeze(self.blocks, self.backbone.device, self.backbone.dtype)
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
