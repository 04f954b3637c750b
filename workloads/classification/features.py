"""Summaries of a block's activations: tokens, maps in either layout, or plain vectors."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def overall(activation: Tensor, prefix_tokens: int) -> Tensor:
    """[batch, channels]: the class token if there is one, else the mean over space."""
    if activation.ndim == 3 and prefix_tokens:
        return activation[:, 0].float()
    return average(activation, prefix_tokens)


def average(activation: Tensor, prefix_tokens: int) -> Tensor:
    return _grid(activation, prefix_tokens).mean((1, 2), dtype=torch.float32)


def centre(activation: Tensor, prefix_tokens: int) -> Tensor:
    """The mean over the middle half of each side, where a picture's subject tends to be."""
    grid = _grid(activation, prefix_tokens)
    side = grid.shape[1]
    middle = slice(side // 4, side - side // 4)
    return grid[:, middle, middle].mean((1, 2), dtype=torch.float32)


def standardise(summary: Tensor) -> Tensor:
    return F.layer_norm(summary, summary.shape[1:])


def join(summaries: list[Tensor]) -> Tensor:
    """Set summaries side by side with equal weight, at a mean square of 1."""
    joined = torch.cat([F.normalize(summary, dim=1) for summary in summaries], 1)
    return joined * math.sqrt(joined.shape[1] / len(summaries))


def _grid(activation: Tensor, prefix_tokens: int) -> Tensor:
    """[batch, side, side, channels]"""
    if activation.ndim == 2:
        return activation[:, None, None]
    if activation.ndim == 3:
        side = math.isqrt(activation.shape[1] - prefix_tokens)
        return torch.unflatten(activation[:, -side * side :], 1, (side, side))
    channels_last = activation.shape[2] != activation.shape[3]  # maps are square
    return activation if channels_last else activation.permute(0, 2, 3, 1)
