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
    return centre(activation, prefix_tokens).mean((1, 2), dtype=torch.float32)


def centre_contrasts(activation: Tensor, prefix_tokens: int) -> list[Tensor]:
    """Return how the centre's top half differs from its bottom, and its left from its right.

    These keep what an average loses, and what a character or a sign consists of: what is where.
    Each is at most 1 long.
    """
    grid, contrasts = centre(activation, prefix_tokens), []
    half = (grid.shape[1] + 1) // 2
    for view in (grid, grid.transpose(1, 2)):
        first, second = (
            F.normalize(standardise(part.mean((1, 2), dtype=torch.float32)), dim=1)
            for part in (view[:, :half], view[:, -half:])
        )
        contrasts.append((first - second) / 2)
    return contrasts


def standardise(features: Tensor) -> Tensor:
    """Give each sample zero mean and unit variance: layer norm with no parameters."""
    return F.layer_norm(features, features.shape[1:])


def normalised(*parts: Tensor) -> list[Tensor]:
    """Give each row of each of these [batch, channels] features a length of 1."""
    return [F.normalize(features, dim=1) for features in parts]


def concatenate(parts: list[Tensor]) -> Tensor:
    """Join [batch, channels] features, scaled so that parts of length 1 give a mean square of 1."""
    joined = torch.cat(parts, 1)
    return joined * math.sqrt(joined.shape[1] / len(parts))


def centre(activation: Tensor, prefix_tokens: int) -> Tensor:
    """View the central half of each side, as [batch, side, side, channels]."""
    grid = _grid(activation, prefix_tokens)
    side = grid.shape[1]
    middle = slice(side // 4, side - side // 4)
    return grid[:, middle, middle]


def _grid(activation: Tensor, prefix_tokens: int) -> Tensor:
    """View any layout as [batch, side, side, channels]."""
    if activation.ndim == 2:
        return activation[:, None, None]
    if activation.ndim == 3:
        side = math.isqrt(activation.shape[1] - prefix_tokens)
        return torch.unflatten(activation[:, -side * side :], 1, (side, side))
    channels_last = activation.shape[2] != activation.shape[3]  # maps are square
    return activation if channels_last else activation.permute(0, 2, 3, 1)
