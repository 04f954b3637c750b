"""Pools a block's activations to [batch, channels], from tokens, NCHW or NHWC maps, or vectors."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def global_pool(activation: Tensor, prefix_tokens: int) -> Tensor:
    """Return the class token if there is one, else the global average pool."""
    if activation.ndim == 3 and prefix_tokens:
        return activation[:, 0].float()
    return average_pool(activation, prefix_tokens)


def average_pool(activation: Tensor, prefix_tokens: int) -> Tensor:
    """Average over all spatial positions, ignoring the prefix tokens."""
    return _grid(activation, prefix_tokens).mean((1, 2), dtype=torch.float32)


def centre_pool(activation: Tensor, prefix_tokens: int) -> Tensor:
    """Average over the central half of each side, where an image's subject tends to be."""
    grid = _grid(activation, prefix_tokens)
    side = grid.shape[1]
    middle = slice(side // 4, side - side // 4)
    return grid[:, middle, middle].mean((1, 2), dtype=torch.float32)


def standardise(features: Tensor) -> Tensor:
    """Give each sample zero mean and unit variance: layer norm with no parameters."""
    return F.layer_norm(features, features.shape[1:])


def concat_normalised(parts: list[Tensor]) -> Tensor:
    """L2-normalise and concatenate [batch, channels] features, scaled to a mean square of 1."""
    joined = torch.cat([F.normalize(features, dim=1) for features in parts], 1)
    return joined * math.sqrt(joined.shape[1] / len(parts))


def _grid(activation: Tensor, prefix_tokens: int) -> Tensor:
    """View any layout as [batch, side, side, channels]."""
    if activation.ndim == 2:
        return activation[:, None, None]
    if activation.ndim == 3:
        side = math.isqrt(activation.shape[1] - prefix_tokens)
        return torch.unflatten(activation[:, -side * side :], 1, (side, side))
    channels_last = activation.shape[2] != activation.shape[3]  # maps are square
    return activation if channels_last else activation.permute(0, 2, 3, 1)
