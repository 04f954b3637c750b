"""Draws the pictures in answers and in the report."""

import base64
import io
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

GUTTER = 4


def to_bytes(values: Tensor) -> Tensor:
    """From 0 to 1, as pixels."""
    return (255 * values).round().clamp(0, 255).to(torch.uint8)


def strip(rows: Sequence[Sequence[Tensor]], size: tuple[int, int]) -> bytes:
    """A PNG of [height, width, 3] pixels side by side, each stretched to this width and height."""
    across, down = (side + GUTTER for side in size)
    whole = (across * max(map(len, rows)) - GUTTER, down * len(rows) - GUTTER)
    sheet = Image.new("RGB", whole, "white")
    for y, row in enumerate(rows):
        for x, pixels in enumerate(row):
            tile = Image.fromarray(pixels.numpy()).resize(size, Image.Resampling.NEAREST)
            sheet.paste(tile, (x * across, y * down))
    sheet.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def png(pixels: Tensor) -> bytes:
    return strip([[pixels]], (pixels.shape[1], pixels.shape[0]))


def as_text(content: bytes) -> str:
    return base64.b64encode(content).decode()


def pixels_of(text: str) -> Tensor:
    """Undoes `as_text(png(pixels))`."""
    return torch.from_numpy(np.array(Image.open(io.BytesIO(base64.b64decode(text)))))
