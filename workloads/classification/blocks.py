"""Splits a model into a sequence of blocks, so that an expert can branch off after any of them."""

import copy
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any

import torch
import torchvision
from timm.models import VisionTransformer
from torch import Tensor, nn

HEAD_NAMES = {"global_pool", "avgpool", "head", "heads", "fc", "classifier"}


def split_blocks(model: nn.Module) -> nn.Sequential:
    """Split the model, less its classifier, into blocks that share its parameters."""
    if isinstance(model, VisionTransformer):
        stem = _without(model, "blocks", "norm", "attn_pool", "fc_norm")
        return _group([_Features(stem), *model.blocks, model.norm])
    if isinstance(model, torchvision.models.VisionTransformer):
        stem = _TorchvisionStem(model)
        return _group([stem, *model.encoder.layers, model.encoder.ln])
    body = takewhile(lambda child: child[0] not in HEAD_NAMES, model.named_children())
    layers = [layer for _, layer in body]
    if isinstance(model, torchvision.models.AlexNet | torchvision.models.VGG):
        layers += [model.avgpool, nn.Flatten(), *model.classifier[:-1]]
    return _group(_flatten(layers))


def single_block(model: nn.Module) -> nn.Sequential:
    """Wrap a timm model as one block, for architectures that are not purely sequential."""
    return nn.Sequential(_Features(_without(model, *HEAD_NAMES)))


@torch.no_grad()
def matches_model(blocks: nn.Sequential, model: Any, images: Tensor) -> bool:
    """Check that the blocks give the same features as the model on these images."""
    try:
        actual = blocks(images)
    except (RuntimeError, TypeError, ValueError, AttributeError):
        return False
    if hasattr(model, "forward_features"):
        expected = model.forward_features(images)
    else:
        outputs: list[Tensor] = []
        last = list(_flatten([blocks]))[-1]
        with last.register_forward_hook(lambda _, __, output: outputs.append(output.clone())):
            model(images)
        expected = outputs[-1]
    return (
        isinstance(actual, Tensor)
        and actual.shape == expected.shape
        and torch.allclose(actual, expected, rtol=1e-3, atol=1e-5)
    )


def _flatten(layers: Iterable[nn.Module]) -> Iterator[nn.Module]:
    for layer in layers:
        if type(layer).forward is nn.Sequential.forward:
            yield from _flatten(layer.children())
        else:
            yield layer


def _group(layers: Iterable[nn.Module]) -> nn.Sequential:
    """Start a block at each layer that has a matrix or a kernel; norms and activations follow."""
    blocks = nn.Sequential()
    block = None
    for layer in layers:
        if block is None or any(weight.ndim > 1 for weight in layer.parameters()):
            blocks.append(block := nn.Sequential())
        block.append(layer)
    return blocks.eval()


def _without(model: nn.Module, *names: str) -> nn.Module:
    """Make a shallow copy of the model, with these children replaced by the identity."""
    clone = copy.copy(model)
    clone._modules = {
        name: nn.Identity() if name in names else child for name, child in model._modules.items()
    }
    return clone


class _Features(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Any:
        return self.model.forward_features(images)


class _TorchvisionStem(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.patches = model.conv_proj
        self.class_token = model.class_token
        self.positions = model.encoder.pos_embedding

    def forward(self, images: Tensor) -> Any:
        patches = self.patches(images).flatten(2).transpose(1, 2)
        return (
            torch.cat([self.class_token.expand(len(images), -1, -1), patches], 1) + self.positions
        )
