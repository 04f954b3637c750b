"""Encodes the PNG images in answers and in the report."""

import base64
import io
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

GUTTER = 4
"""Pixels between the tiles of a grid."""


def to_uint8(values: Tensor) -> Tensor:
    """Convert values from 0 to 1 into pixels from 0 to 255."""
    return (255 * values).round().clamp(0, 255).to(torch.uint8)


def image_grid(rows: Sequence[Sequence[Tensor]], size: tuple[int, int]) -> bytes:
    """Tile rows of [height, width, 3] images into one PNG, each resized to (width, height)."""
    cell_width, cell_height = (side + GUTTER for side in size)
    canvas_size = (cell_width * max(map(len, rows)) - GUTTER, cell_height * len(rows) - GUTTER)
    canvas = Image.new("RGB", canvas_size, "white")
    for y, row in enumerate(rows):
        for x, pixels in enumerate(row):
            tile = Image.fromarray(pixels.numpy()).resize(size, Image.Resampling.NEAREST)
            canvas.paste(tile, (x * cell_width, y * cell_height))
    canvas.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def encode_png(pixels: Tensor) -> bytes:
    """Encode [height, width, 3] uint8 pixels as a PNG."""
    return image_grid([[pixels]], (pixels.shape[1], pixels.shape[0]))


def to_base64(content: bytes) -> str:
    """Encode a file's bytes as base64 text, for JSON."""
    return base64.b64encode(content).decode()


def decode_png(text: str) -> Tensor:
    """Decode a PNG in base64 to [height, width, 3] uint8 pixels."""
    return torch.from_numpy(np.array(Image.open(io.BytesIO(base64.b64decode(text)))))
