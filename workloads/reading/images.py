"""Decodes and resizes images, identically for training and serving."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pillow_heif
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.BmpImagePlugin import BmpImageFile
from torch import Tensor

from workloads.base import InputFile
from workloads.errors import ExpertGateError, first_line

MAX_PIXELS = 80_000_000
MAX_SIDE = 100_000
REDUCING_GAP = 3
"""Pillow's `reducing_gap`: fast downscaling is used down to this multiple of the target size."""
# An allowlist: Pillow opens other formats too, some by running external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "PPM")
# Includes formats that cannot be decoded, so that such files are reported and not ignored.
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"}
    | {".ppm", ".pgm", ".pbm", ".heic", ".heif", ".jp2", ".jxl"}
)
UNSUPPORTED_SUFFIXES = frozenset(
    {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"}
    | {".svg", ".eps", ".psd", ".xcf", ".tga", ".exr", ".dcm"}
)
"""Formats that cannot be decoded. They only cause a warning, as a JPEG copy is often there too."""
DECODE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, struct.error)
"""What the decoders raise on a damaged file."""
CHANNELS = (1, 3, 4)
NEAR_WHITE = 240
"""A transparent image with no pixel darker than this would be invisible on white."""
TOO_LARGE = f"The image has more than {MAX_PIXELS // 10**6} megapixels. Scale it down."

Source = Path | bytes | Image.Image

# Oversized images raise an error (see MAX_PIXELS), so Pillow's warning is redundant.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", ".*EXIF", UserWarning)
pillow_heif.register_heif_opener(thumbnails=False)
# Use blocks over 32 MiB, which glibc returns to the OS. It keeps smaller ones in per-thread arenas.
Image.core.set_block_size(64 << 20)  # type: ignore[attr-defined]


def is_image(path: Path) -> bool:
    """Whether a file is an image, by its extension or else by its content."""
    if path.suffix.lower() in SUFFIXES:
        return path.is_file() or not path.exists()  # a broken link is named when it is read
    try:
        if path.is_file():
            Image.open(path, formats=FORMATS).close()
    except Image.DecompressionBombError:
        return True
    except DECODE_ERRORS:
        return False
    return path.is_file()


def names_an_image(cell: str) -> bool:
    """Whether a string ends in an image extension."""
    return PurePosixPath(cell).suffix.lower() in SUFFIXES


def in_cell(cell: Any, folder: Path) -> Source:
    """Return the image in a table's cell, or its path joined to `folder`."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, np.ndarray):
        return from_array(cell)
    if isinstance(cell, bytes | Image.Image):
        return cell
    if isinstance(cell, str) and cell:
        return folder / cell.replace("\\", "/")
    raise ExpertGateError("This row has no image. Give it an image's bytes or path, or drop it.")


def from_array(array: np.ndarray) -> Image.Image:
    """Convert a [height, width] or [height, width, channels] array, of grey, RGB or RGBA."""
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    is_shaped = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in CHANNELS)
    if not (is_shaped and array.size and array.dtype.kind in "buif"):
        raise ExpertGateError(
            f"An array of {array.dtype} with the shape {array.shape} is not an image. "
            "Give numbers, as [height, width] or [height, width, 3]."
        )
    if array.dtype in (np.uint8, np.bool_):
        return Image.fromarray(array * np.uint8(255) if array.dtype == np.bool_ else array)
    try:
        mode = "I;16" if array.dtype == np.uint16 else "F" if array.dtype.kind == "f" else "I"
        return _eight_bit(array, mode)
    except ValueError as error:
        raise ExpertGateError(
            f"The array is not an image: {error}. Give pixels that are not normalised."
        ) from None


def to_pixels(source: Source, size: int) -> Tensor:
    """Decode to a uint8 RGB tensor [size, size, 3]: EXIF-rotated, and resized without cropping."""
    image = _decode(source, size).resize(
        (size, size), Image.Resampling.BICUBIC, reducing_gap=REDUCING_GAP
    )
    return torch.from_numpy(np.array(image))


def to_image(source: Source, longest: int) -> Image.Image:
    """Decode to an EXIF-rotated RGB image, with no side longer than `longest`."""
    image = _decode(source, longest)
    image.thumbnail((longest, longest))
    return image


def to_png(pixels: Tensor, side: int = 112) -> bytes:
    """Encode a uint8 tensor [height, width, 3] as a PNG thumbnail, at most `side` on a side."""
    image = Image.fromarray(pixels.numpy())
    image.thumbnail((side, side))
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def to_file(source: Source) -> InputFile:
    """Return an image's own bytes, so that its fingerprint holds, or else a PNG of it."""
    with _opened(source, MAX_SIDE) as image:
        if isinstance(source, Image.Image):
            _decode(image, MAX_SIDE).save(file := io.BytesIO(), "PNG")
            return InputFile(file.getvalue(), ".png")
        suffix = ".jpg" if image.format in ("JPEG", "MPO") else f".{image.format}".lower()
        return InputFile(source.read_bytes() if isinstance(source, Path) else source, suffix)


def decoded_size(content: bytes, size: int) -> int:
    """Estimate from its header the bytes needed to decode an image. 0 if it is invalid."""
    try:
        with _opened(content, size) as image:
            if image.info.get("progressive"):  # its coefficients are all held, at full size
                image = Image.open(io.BytesIO(content), formats=FORMATS)
            return max(len(content), 4 * image.width * image.height)
    except ExpertGateError:
        return 0


def _decode(source: Source, size: int) -> Image.Image:
    with _opened(source, size) as image:
        if image is source:
            return _rgb(ImageOps.exif_transpose(image))
        if isinstance(image, BmpImageFile):
            image = _with_alpha(image)
        ImageOps.exif_transpose(image, in_place=True)
        return _rgb(image)


@contextmanager
def _opened(source: Source, size: int) -> Iterator[Image.Image]:
    """Open an image lazily, turning decoder errors in the block into ExpertGateError."""
    try:
        if isinstance(source, Image.Image):
            yield _checked(source)
            return
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        with Image.open(file, formats=FORMATS) as image:
            _checked(image).draft(
                None, (REDUCING_GAP * size, REDUCING_GAP * size)
            )  # affects only JPEG
            yield image
    except Image.DecompressionBombError:
        raise ExpertGateError(TOO_LARGE) from None
    except UnidentifiedImageError:
        raise ExpertGateError(
            f"This is not an image in a known format, or is damaged. "
            f"Save it as one of {', '.join(FORMATS)}."
        ) from None
    except FileNotFoundError:
        raise ExpertGateError("There is no such file. Check the path.") from None
    except DECODE_ERRORS as error:
        raise ExpertGateError(
            f"The image cannot be read ({first_line(error)}). Replace it with an undamaged copy."
        ) from None


def _checked(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise ExpertGateError(TOO_LARGE)
    if max(image.size) > MAX_SIDE:
        raise ExpertGateError(f"The image has a side of over {MAX_SIDE:,} pixels. Scale it down.")
    return image


def _with_alpha(bitmap: BmpImageFile) -> Image.Image:
    """Restore the alpha channel that Pillow drops from a 32-bit BMP, unless it is all zero."""
    [tile] = bitmap.tile
    if bitmap.fp and tile.args and tile.args[0] == "BGRX" and not bitmap.info["compression"]:
        bitmap.fp.seek(tile.offset)
        content = bitmap.fp.read(4 * bitmap.width * bitmap.height)
        whole = Image.frombytes("RGBA", bitmap.size, content, "raw", "BGRA", *tile.args[1:])
        if whole.getbbox(alpha_only=True):
            return whole
    return bitmap


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(np.asarray(image), image.mode)
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        on_white = _on_background(image, "white")
        is_visible = any(on_white.convert("L").histogram()[: NEAR_WHITE + 1])
        return on_white if is_visible else _on_background(image, "black")
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bit(values: np.ndarray, mode: str) -> Image.Image:
    """Scale a 16- or 32-bit image to 8 bits, inferring the white level. Pillow would clip it."""
    if mode == "F" and values.max() < 2:  # resampling overshoots 1
        values = values.clip(max=1)
    whites = {"F": (1, 255, 65535), "I": (255, 65535)}.get(mode, (65535,))
    white = next((white for white in whites if values.max() <= white), None)
    if white is None or values.min() < 0:
        raise ValueError("its values are not from 0 to 1, 255 or 65,535")
    return Image.fromarray((values * np.float32(255 / white)).round().astype(np.uint8))


def _on_background(image: Image.Image, colour: str) -> Image.Image:
    background = Image.new("RGB", image.size, colour)
    background.paste(image, mask=image)
    return background
