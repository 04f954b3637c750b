"""Turns an encoder's token states into the features that class statistics are kept in.

They are random Fourier features (Rahimi and Recht, 2007) of the mean token, so a linear
discriminant on them approximates one with a Gaussian kernel, as in KLDA (Momeni et al., 2025).
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BLOCK_WIDTH = 1536


class FourierFeatures(nn.Module):
    """Two blocks: the last layer's, for meaning, and those of two lower layers, for wording."""

    centres: Tensor
    top: Tensor
    lower: Tensor

    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.layers = (layers, math.ceil(layers / 4), math.ceil(layers / 2))
        self.register_buffer("centres", torch.zeros(len(self.layers), width))
        generator = torch.Generator().manual_seed(0)
        self.register_buffer("top", _frequencies(width, generator))
        self.register_buffer("lower", _frequencies(2 * width, generator))

    def pool(self, states: Sequence[Tensor], mask: Tensor) -> Tensor:
        """Return [batch, 3, width]: the direction of the mean token in each of the layers."""
        weights = mask[:, None].float()
        means = [weights @ states[layer].float() for layer in self.layers]
        return F.normalize(torch.cat(means, 1), dim=2)

    def forward(self, pooled: Tensor) -> Tensor:
        """Return [batch, 2 * BLOCK_WIDTH] features, with a mean square of 1.

        Some encoders put all texts in a narrow cone. Centred, one kernel width suits them all.
        """
        directions = F.normalize(pooled - self.centres, dim=2)
        top, lower = directions[:, 0], directions[:, 1:].flatten(1) / math.sqrt(2)
        angles = (top @ self.top, lower @ self.lower)
        return math.sqrt(2) * torch.cat(
            [f(each) for each in angles for f in (torch.cos, torch.sin)], 1
        )


def _frequencies(width: int, generator: torch.Generator) -> Tensor:
    """Draw them orthogonal in groups (Yu et al., 2016), which approximates the kernel better."""
    groups = torch.randn(math.ceil(BLOCK_WIDTH / 2 / width), width, width, generator=generator)
    return math.sqrt(width) * torch.cat(list(torch.linalg.qr(groups).Q), 1)[:, : BLOCK_WIDTH // 2]
