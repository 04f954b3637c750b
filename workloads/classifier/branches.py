"""The trainable form of an expert's upper blocks."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from workloads.classifier.adapters import (
    Adapter,
    Segment,
    applying,
)
from workloads.classifier.backbone import Backbone


class Branch(nn.Module, ABC):
    """The backbone's last `depth` blocks, changed in some way, with a head.

    Its input is the result of `Backbone.lower` for that depth.
    """

    def __init__(self, backbone: Backbone, depth: int, blocks: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.depth = backbone, depth
        self.blocks = blocks
        self.head = head
        # Always in evaluation mode: batch statistics from a few samples do more harm than good.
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
        run, fresh = backbone.trainable(depth)
        factors = [start.get(name, factor).clone() for name, factor in fresh.items()]
        super().__init__(backbone, depth, nn.ParameterList(factors), head)
        self._names, self._run = list(fresh), run

    def features(self, lower: list[Tensor]) -> Tensor:
        """Return the same features as the gates read, but adapted."""
        adapter = self.backbone.place(dict(zip(self._names, self.blocks, strict=True)))
        with applying([Segment(adapter, len(lower[-1]))]):
            return self._run(lower)

    def adapter(self) -> Adapter:
        """Return the adapter as it is now, on the CPU, rounded as the store will keep it."""
        factors = (factor.detach().cpu().half().float() for factor in self.blocks)
        return dict(zip(self._names, factors, strict=True))
