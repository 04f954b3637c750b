"""A frozen linear layer that is faster on CPUs than a plain one, and still takes adapters."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workloads.classifier.adapters import add_updates, is_adapted

BATCH_SIZE_HINT = 256
"""A hint of the tokens in a batch. oneDNN picks a weight layout by it, but accepts any number."""


def can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether PackedLinear runs on this device, at this precision."""
    has_kernels = dtype == torch.bfloat16 or torch.cpu.get_capabilities().get("avx2", False)
    return device.type == "cpu" and has_kernels and torch.backends.mkldnn.is_available()


class PackedLinear(nn.Module):
    """A linear layer fused with an [outputs] gain or a GELU: one oneDNN call on prepacked weights.

    These are the operators that torch.compile would emit, without its minute of compilation.
    """

    name: str
    """Its name in an adapter."""

    def __init__(
        self, linear: nn.Module, dtype: torch.dtype, gain: Tensor | None = None, gelu: bool = False
    ):
        super().__init__()
        assert isinstance(linear, nn.Linear)
        scale = torch.ones(linear.out_features) if gain is None else gain
        self._weight = _pack((linear.weight * scale[:, None]).to(dtype))
        self._bias = None if linear.bias is None else (linear.bias * scale).to(dtype)
        self._gain = None if gain is None else gain.to(dtype)
        self._gelu = gelu
        self._is_fused = not gelu or dtype == torch.bfloat16  # in float32, torch's GELU is faster

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer, and any adapters that are in use."""
        if self._is_fused and not (x.requires_grad or is_adapted(self.name)):
            return _linear(x, self._weight, self._bias, self._gelu)
        rows = x.flatten(0, -2)
        y: Tensor = (
            _WithGradient.apply(rows, self)
            if x.requires_grad
            else _linear(rows, self._weight, self._bias)
        )
        add_updates(self.name, rows, y, gain=self._gain)
        if self._gelu:
            y = F.gelu(y) if y.requires_grad else torch.ops.aten.gelu_(y)
        return y.view(*x.shape[:-1], -1)

    @cached_property
    def _transposed(self) -> Tensor:
        return _pack(self._weight.to_dense().T.contiguous())


class _WithGradient(torch.autograd.Function):
    """A PackedLinear's product, which passes a gradient on to its input."""

    @staticmethod
    def forward(context: Any, x: Tensor, layer: PackedLinear) -> Tensor:
        context.layer = layer
        return _linear(x, layer._weight, layer._bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _linear(gradients[0], context.layer._transposed), None


def _pack(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, BATCH_SIZE_HINT)
    return packed


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
    post_op = ("gelu", (), "none") if gelu else ("none", (), "")
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, *post_op)
    return y
