"""Optimises frozen blocks for inference, with fused and prepacked layers on bfloat16 CPUs."""

import torch
from timm.layers import Attention, LayerScale, Mlp
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from workloads.classification.adapters import add_updates, is_adapted, make_adaptable

BATCH_SIZE_HINT = 256
"""A hint of the tokens in a batch. oneDNN picks a weight layout by it, but accepts any number."""


def freeze(blocks: nn.Sequential, device: torch.device, dtype: torch.dtype) -> nn.Sequential:
    """Convert blocks for inference, in place. They can no longer be trained, copied or saved."""
    blocks.requires_grad_(False)
    if device.type == "cpu" and dtype == torch.bfloat16:
        for name, block in blocks.named_modules():
            if type(block) is Block:
                _pack(block, name)
    return make_adaptable(blocks.to(device, dtype))


def _pack(block: Block, prefix: str) -> None:
    """Fuse a standard ViT block's linear layers with their GELU or LayerScale."""
    if type(attention := block.attn) is Attention and type(mlp := block.mlp) is Mlp:
        gelu = type(mlp.act) is nn.GELU and mlp.act.approximate == "none"
        layers = {
            "attn.qkv": _PackedLinear(attention.qkv),
            "attn.proj": _PackedLinear(attention.proj, block.ls1),
            "mlp.fc1": _PackedLinear(mlp.fc1, gelu=gelu),
            "mlp.act": nn.Identity() if gelu else mlp.act,
            "mlp.fc2": _PackedLinear(mlp.fc2, block.ls2),
            "ls1": nn.Identity(),
            "ls2": nn.Identity(),
        }
        for name, layer in layers.items():
            block.set_submodule(name, layer)
            if isinstance(layer, _PackedLinear):
                layer.name = f"{prefix}.{name}"


class _PackedLinear(nn.Module):
    """A linear layer fused with a LayerScale or a GELU: one oneDNN call on prepacked weights.

    These are the operators that torch.compile would emit, without its minute of compilation.
    """

    name: str
    """Its name in an adapter."""

    def __init__(self, linear: nn.Module, scale: nn.Module | None = None, gelu: bool = False):
        super().__init__()
        assert isinstance(linear, nn.Linear)
        gain = scale.gamma if isinstance(scale, LayerScale) else torch.ones(linear.out_features)
        weight = (linear.weight * gain[:, None]).bfloat16()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, BATCH_SIZE_HINT)
        self._bias = None if linear.bias is None else (linear.bias * gain).bfloat16()
        self._gain = gain.bfloat16() if isinstance(scale, LayerScale) else None
        self._gelu = gelu

    def forward(self, x: Tensor) -> Tensor:
        if not is_adapted(self.name):
            return self._linear(x, self._gelu)
        add_updates(self.name, x, y := self._linear(x, gelu=False), gain=self._gain)
        return torch.ops.aten.gelu_(y) if self._gelu else y

    def _linear(self, x: Tensor, gelu: bool) -> Tensor:
        post_op = ("gelu", (), "none") if gelu else ("none", (), "")
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, *post_op)
        return y
