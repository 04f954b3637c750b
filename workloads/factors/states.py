"""Parses states: [height, width, 3] images with values from 0 to 1, or short vectors."""

import json
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from workloads.errors import ExpertGateError, about
from workloads.reading.images import in_cell, to_image

MAX_SIDE = 32
MAX_VALUES = 256
GATE_SIDE, GATE_COLOUR_SIDE = 12, 4
PICTURE_FEATURES = GATE_SIDE**2 + 3 * GATE_COLOUR_SIDE**2 + 2
PIXEL_RESOLUTION = 0.03
"""The floor on the gate's standard deviations, for images."""


def from_cell(cell: Any, folder: Path) -> Tensor:
    """Parse a state from a table's cell: an image, a list, or a list as text, such as `[1, 2]`."""
    if isinstance(cell, str) and cell.startswith("["):
        with suppress(ValueError, RecursionError):
            return to_state(json.loads(cell))
        raise ExpertGateError(f"{cell[:40]!r} is not a list of numbers. Write it as [0.5, 2].")
    if isinstance(cell, list | int | float):
        return to_state(cell)
    with about(source) if isinstance(source := in_cell(cell, folder), Path) else nullcontext():
        return to_state(source)


def to_state(given: Any) -> Tensor:
    """Convert an image or a list of numbers to a state. An image is shrunk to fit MAX_SIDE."""
    if isinstance(given, Path | bytes | Image.Image):
        return torch.from_numpy(np.array(to_image(given, MAX_SIDE))) / 255
    try:
        values = torch.from_numpy(np.array(given, dtype=float)).float().flatten()
    except (ValueError, TypeError, OverflowError):
        raise ExpertGateError("A state is an image or a list of numbers. Give either.") from None
    if not 0 < len(values) <= MAX_VALUES:
        raise ExpertGateError(
            f"A state has from 1 to {MAX_VALUES} numbers, and this has {len(values)}. "
            "Give a picture as an image file."
        )
    if not values.isfinite().all():
        raise ExpertGateError("The state has a value that is missing or not finite. Correct it.")
    return values


def describe(shape: tuple[int, ...]) -> str:
    """Describe a state's shape, for a message."""
    if not shape[1:]:
        return f"a list of {shape[0]} numbers"
    return f"a picture {'that shrinks to' if MAX_SIDE in shape else 'of'} {shape[1]}x{shape[0]}"


def gate_features(state: Tensor) -> Tensor:
    """Return one state's [PICTURE_FEATURES + MAX_VALUES] gate features.

    Images and vectors use separate positions, and leave the rest NaN, which the gate takes as
    absent. An image's features are its downsampled luminance and colour, and its size.
    """
    features = torch.full([PICTURE_FEATURES + MAX_VALUES], torch.nan)
    if state.dim() == 1:
        features[PICTURE_FEATURES:][: len(state)] = state
        return features
    channels = state.movedim(-1, 0)
    luminance = channels.mean(0, keepdim=True)
    parts = [
        F.adaptive_avg_pool2d(luminance, GATE_SIDE),
        F.adaptive_avg_pool2d(channels - luminance, GATE_COLOUR_SIDE),
        torch.tensor(state.shape[:2]),
    ]
    features[:PICTURE_FEATURES] = torch.cat([part.flatten() for part in parts])
    return features
