"""A Dynamic Filter Network (De Brabandere et al., 2016), small enough for a CPU."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIZE = 64
SEEN = AHEAD = 3
TAPS = 9
STILL = 4.0
"""The centre tap's logit at the start, so that the first guess is about that nothing moves."""
LUMA = torch.tensor([0.299, 0.587, 0.114])


def grey(frames: Tensor) -> Tensor:
    """[..., channels, height, width] to one channel."""
    return frames if frames.shape[-3] == 1 else (frames * LUMA[:, None, None]).sum(-3, True)


def from_pixels(pixels: Tensor) -> Tensor:
    """[..., height, width, 3] bytes to [..., 3, height, width] from 0 to 1."""
    return pixels.movedim(-1, -3) / 255


class DynamicFilters(nn.Module):
    """Makes a filter for each 2x2 block from the motion that it sees, and applies it."""

    def __init__(self) -> None:
        super().__init__()
        self.near = _layer(5, 16, stride=2)
        self.far = nn.Sequential(_layer(16, 32, stride=2), _layer(32, 32), _layer(32, 32))
        self.joined = nn.Conv2d(48, 24, 3, padding=1)
        self.taps = nn.Conv2d(24, TAPS**2, 1)
        self.taps.bias = nn.Parameter(STILL * torch.eye(TAPS**2)[TAPS**2 // 2].clone())
        axis = torch.linspace(-1, 1, SIZE)
        self._places = torch.stack(torch.meshgrid(axis, axis, indexing="ij"))

    def forward(self, seen: Tensor) -> Tensor:
        """[batch, SEEN, channels, SIZE, SIZE] to the next AHEAD, each fed back for the next."""
        frames = list(seen.unbind(1))
        for _ in range(AHEAD):
            frames.append(apply_filters(self._filters(frames[-SEEN:]), frames[-1]))
        return torch.stack(frames[SEEN:], 1)

    def _filters(self, frames: list[Tensor]) -> Tensor:
        first, second, last = map(grey, frames)
        places = self._places.expand(len(last), -1, -1, -1)
        view = torch.cat([4 * last - 2, 10 * (last - second), 10 * (second - first), places], 1)
        near = self.near(view)
        far = F.interpolate(self.far(near), scale_factor=2)
        # Without a norm, the centre tap's logit runs away, and the network only copies. A third of
        # the channels keep their means, which tell of motion across the whole frame.
        local, overall = self.joined(torch.cat([near, far], 1)).split(16, 1)
        hidden = torch.cat([F.instance_norm(local), F.group_norm(overall, 1)], 1)
        logits: Tensor = self.taps(F.leaky_relu(hidden, 0.1))
        return logits.softmax(1)


def apply_filters(filters: Tensor, frame: Tensor) -> Tensor:
    """[batch, TAPS², SIZE / 2, SIZE / 2] filters on a [batch, channels, SIZE, SIZE] frame."""
    padded = F.pad(frame, [TAPS // 2] * 4, "replicate")
    blocks = filters.shape[2:]
    patches = F.unfold(padded, TAPS + 1, stride=2).view(len(frame), -1, TAPS + 1, TAPS + 1, *blocks)
    weights = filters.view(len(frame), 1, TAPS, TAPS, *blocks)
    corners = [
        (patches[:, :, y : y + TAPS, x : x + TAPS] * weights).sum((2, 3))
        for y, x in itertools.product(range(2), repeat=2)
    ]
    return F.pixel_shuffle(torch.stack(corners, 2).flatten(1, 2), 2)


def _layer(before: int, after: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(before, after, 3, stride, 1), nn.LeakyReLU(0.1))
