"""A Dynamic Filter Network (De Brabandere et al., 2016), small enough for a CPU."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIZE = 64
CONTEXT = HORIZON = 3
"""The numbers of input frames and of predicted frames."""
KERNEL = 9
"""The side of each predicted filter."""
CENTRE_LOGIT = 4.0
"""The initial logit of each filter's centre, so that the network starts by predicting no motion."""
LUMA = torch.tensor([0.299, 0.587, 0.114])
"""The weights of red, green and blue in greyscale (ITU-R BT.601)."""


def grey(frames: Tensor) -> Tensor:
    """Convert [..., channels, height, width] frames to one greyscale channel."""
    return frames if frames.shape[-3] == 1 else (frames * LUMA[:, None, None]).sum(-3, True)


def from_pixels(pixels: Tensor) -> Tensor:
    """Convert [..., height, width, 3] uint8 pixels to [..., 3, height, width] floats in [0, 1]."""
    return pixels.movedim(-1, -3) / 255


class DynamicFilters(nn.Module):
    """Predicts a softmax filter for each 2x2 block of the last frame, and applies it.

    The filters come from a small encoder-decoder on that frame, the last two frame differences and
    the pixel coordinates. The layers' attribute names are keys in the store.
    """

    def __init__(self) -> None:
        super().__init__()
        self.near = _conv_block(5, 16, stride=2)
        self.far = nn.Sequential(
            _conv_block(16, 32, stride=2), _conv_block(32, 32), _conv_block(32, 32)
        )
        self.joined = nn.Conv2d(48, 24, 3, padding=1)
        self.taps = nn.Conv2d(24, KERNEL**2, 1)
        self.taps.bias = nn.Parameter(CENTRE_LOGIT * torch.eye(KERNEL**2)[KERNEL**2 // 2].clone())
        axis = torch.linspace(-1, 1, SIZE)
        self._coordinates = torch.stack(torch.meshgrid(axis, axis, indexing="ij"))

    def forward(self, context: Tensor) -> Tensor:
        """Map [batch, CONTEXT, channels, SIZE, SIZE] to the next HORIZON, autoregressively."""
        frames = list(context.unbind(1))
        for _ in range(HORIZON):
            frames.append(apply_filters(self._filters(frames[-CONTEXT:]), frames[-1]))
        return torch.stack(frames[CONTEXT:], 1)

    def _filters(self, frames: list[Tensor]) -> Tensor:
        first, second, last = map(grey, frames)
        coordinates = self._coordinates.expand(len(last), -1, -1, -1)
        inputs = torch.cat(
            [4 * last - 2, 10 * (last - second), 10 * (second - first), coordinates], 1
        )
        near = self.near(inputs)
        far = F.interpolate(self.far(near), scale_factor=2)
        # Without normalisation, the centre logit diverges and the network only copies. A third of
        # the channels keep their spatial means, which carry the motion of the whole frame.
        local, frame_wide = self.joined(torch.cat([near, far], 1)).split(16, 1)
        hidden = torch.cat([F.instance_norm(local), F.group_norm(frame_wide, 1)], 1)
        logits: Tensor = self.taps(F.leaky_relu(hidden, 0.1))
        return logits.softmax(1)


def apply_filters(filters: Tensor, frame: Tensor) -> Tensor:
    """Filter each 2x2 block of a [batch, channels, SIZE, SIZE] frame with its own kernel.

    `filters` is [batch, KERNEL², SIZE / 2, SIZE / 2]. The result has the shape of the frame.
    """
    padded = F.pad(frame, [KERNEL // 2] * 4, "replicate")
    blocks = filters.shape[2:]
    patches = F.unfold(padded, KERNEL + 1, stride=2).view(
        len(frame), -1, KERNEL + 1, KERNEL + 1, *blocks
    )
    weights = filters.view(len(frame), 1, KERNEL, KERNEL, *blocks)
    corners = [
        (patches[:, :, y : y + KERNEL, x : x + KERNEL] * weights).sum((2, 3))
        for y, x in itertools.product(range(2), repeat=2)
    ]
    return F.pixel_shuffle(torch.stack(corners, 2).flatten(1, 2), 2)


def _conv_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(in_channels, out_channels, 3, stride, 1), nn.LeakyReLU(0.1))
