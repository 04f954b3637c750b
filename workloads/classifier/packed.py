"""A frozen linear layer that is faster on CPUs with bfloat16, and still takes adapters."""

import torch
from torch import Tensor, nn

from workloads.classifier.adapters import add_updates, is_adapted

BATCH_SIZE_HINT = 256
"""A hint of the tokens in a batch. oneDNN picks a weight layout by it, but accepts any number."""


def can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether PackedLinear runs on this device, at this precision."""
    return device.type == "cpu" and dtype == torch.bfloat16


class PackedLinear(nn.Module):
    """A linear layer fused with an [outputs] gain or a GELU: one oneDNN call on prepacked weights.

    These are the operators that torch.compile would emit, without its minute of compilation.
    """

    name: str
    """Its name in an adapter."""

    def __init__(self, linear: nn.Module, gain: Tensor | None = None, gelu: bool = False):
        super().__init__()
        assert isinstance(linear, nn.Linear)
        scale = torch.ones(linear.out_features) if gain is None else gain
        weight = (linear.weight * scale[:, None]).bfloat16()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, BATCH_SIZE_HINT)
        self._bias = None if linear.bias is None else (linear.bias * scale).bfloat16()
        self._gain = None if gain is None else gain.bfloat16()
        self._gelu = gelu

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer, and any adapters that are in use."""
        if not is_adapted(self.name):
            return self._linear(x, self._gelu)
        add_updates(self.name, x, y := self._linear(x, gelu=False), gain=self._gain)
        return torch.ops.aten.gelu_(y) if self._gelu else y

    def _linear(self, x: Tensor, gelu: bool) -> Tensor:
        post_op = ("gelu", (), "none") if gelu else ("none", (), "")
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, *post_op)
        return y
