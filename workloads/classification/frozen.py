"""Optimises frozen blocks for inference, with fused and prepacked layers on CPUs."""

import torch
from timm.layers import Attention, LayerScale, Mlp
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from workloads.classification.features import centre
from workloads.classifier.adapters import make_adaptable
from workloads.classifier.packed import PackedLinear


def freeze(
    blocks: nn.Sequential, device: torch.device, dtype: torch.dtype, pack: bool
) -> nn.Sequential:
    """Convert blocks for inference, in place. They can no longer be copied or saved."""
    blocks.requires_grad_(False)
    if pack:
        for name, block in blocks.named_modules():
            if type(block) is Block:
                _pack(block, name, dtype)
    return make_adaptable(blocks.to(device, dtype))


def skip_unread_tokens(top: nn.Module, prefix_tokens: int) -> None:
    """Have a ViT's last MLP run only on the tokens that are pooled: the prefix and the centre."""
    if type(block := next(top.children())) is not Block or not prefix_tokens:
        return
    mlp = block.mlp.forward

    def forward(x: Tensor) -> Tensor:
        tokens = torch.arange(x.shape[1], device=x.device)
        read = torch.cat(
            [tokens[:prefix_tokens], centre(tokens[None, :, None], prefix_tokens).flatten()]
        )
        return torch.zeros_like(x).index_copy(1, read, mlp(x[:, read]))

    block.mlp.forward = forward


def _pack(block: Block, prefix: str, dtype: torch.dtype) -> None:
    """Fuse a standard ViT block's linear layers with their GELU or LayerScale."""
    if type(attention := block.attn) is Attention and type(mlp := block.mlp) is Mlp:
        gelu = type(mlp.act) is nn.GELU and mlp.act.approximate == "none"
        layers = {
            "attn.qkv": PackedLinear(attention.qkv, dtype),
            "attn.proj": PackedLinear(attention.proj, dtype, _gain(block.ls1)),
            "mlp.fc1": PackedLinear(mlp.fc1, dtype, gelu=gelu),
            "mlp.act": nn.Identity() if gelu else mlp.act,
            "mlp.fc2": PackedLinear(mlp.fc2, dtype, _gain(block.ls2)),
            "ls1": nn.Identity(),
            "ls2": nn.Identity(),
        }
        for name, layer in layers.items():
            block.set_submodule(name, layer)
            if isinstance(layer, PackedLinear):
                layer.name = f"{prefix}.{name}"


def _gain(scale: nn.Module) -> Tensor | None:
    return scale.gamma if isinstance(scale, LayerScale) else None
