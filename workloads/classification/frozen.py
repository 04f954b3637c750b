"""Blocks that will never learn again, in the form in which they run fastest."""

import torch
from timm.layers import Attention, LayerScale, Mlp
from timm.models.vision_transformer import Block
from torch import Tensor, nn

USUAL_ROWS = 256
"""Tokens in a batch. oneDNN chooses a layout by this, and then takes any number."""


def freeze(blocks: nn.Sequential, device: torch.device, dtype: torch.dtype) -> nn.Sequential:
    """Changes them in place, for good: they can no longer be trained, copied or saved."""
    blocks.requires_grad_(False)
    if device.type == "cpu" and dtype == torch.bfloat16:
        for block in blocks.modules():
            if type(block) is Block:
                _pack(block)
    return blocks.to(device, dtype)


def _pack(block: Block) -> None:
    if type(attention := block.attn) is Attention and type(mlp := block.mlp) is Mlp:
        gelu = type(mlp.act) is nn.GELU and mlp.act.approximate == "none"
        layers = {
            "attn.qkv": _Packed(attention.qkv),
            "attn.proj": _Packed(attention.proj, block.ls1),
            "mlp.fc1": _Packed(mlp.fc1, gelu=gelu),
            "mlp.act": nn.Identity() if gelu else mlp.act,
            "mlp.fc2": _Packed(mlp.fc2, block.ls2),
            "ls1": nn.Identity(),
            "ls2": nn.Identity(),
        }
        for name, layer in layers.items():
            block.set_submodule(name, layer)


class _Packed(nn.Module):
    """A linear layer and what follows it, as one oneDNN call on weights that are laid out once.

    These are the operators that torch.compile ends in, without its minute of compiling.
    """

    def __init__(self, linear: nn.Module, scale: nn.Module | None = None, gelu: bool = False):
        super().__init__()
        assert isinstance(linear, nn.Linear)
        gain = scale.gamma if isinstance(scale, LayerScale) else torch.ones(linear.out_features)
        weight = (linear.weight * gain[:, None]).bfloat16()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, USUAL_ROWS)
        self._bias = None if linear.bias is None else (linear.bias * gain).bfloat16()
        self._then = ("gelu", (), "none") if gelu else ("none", (), "")

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, *self._then)
        return y
