"""Changes to an image that should alter neither its task nor its label."""

import io
from collections.abc import Callable

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import RandomResizedCrop

CROP_AREA = (0.5, 1.0)
CROP_ASPECT = (0.86, 1.16)


def _as_jpeg(image: Image.Image) -> bytes:
    """Compress as JPEG. It barely changes a photo, but adds texture to a drawing's flat colours."""
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


GATE_TRANSFORMS: list[Callable[[Image.Image], Image.Image | bytes]] = [
    lambda i: i.convert("L"),
    _as_jpeg,
]
"""Those that a task's gate should tolerate."""


def random_crops(images: Tensor, generator: torch.Generator) -> Tensor:
    """Crop each of [batch, 3, side, side] images at random, and resize it back.

    There are no flips or colour changes, because a label may depend on either.
    """
    with torch.random.fork_rng(devices=[]):  # torchvision draws from the global generator
        torch.default_generator.manual_seed(int(torch.randint(1 << 62, (), generator=generator)))
        crop = RandomResizedCrop(images.shape[-1], CROP_AREA, CROP_ASPECT, antialias=False)
        return torch.stack([crop(image) for image in images])
