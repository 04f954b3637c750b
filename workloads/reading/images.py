"""From an encoded image to the pixels that a model sees, alike in training and serving."""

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

from workloads.errors import ExpertGateError, first_line

MAX_PIXELS = 80_000_000
MAX_SIDE = 100_000
GAP = 3
"""An image is shrunk the quick way while it is this many times the size that is wanted."""
# Pillow opens more than these, some by running other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "PPM")
# Formats that we cannot decode are listed too, so that they are refused rather than passed over.
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"}
    | {".ppm", ".pgm", ".pbm", ".heic", ".heif", ".jp2", ".jxl"}
)
FOREIGN_SUFFIXES = frozenset(
    {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"}
    | {".svg", ".eps", ".psd", ".xcf", ".tga", ".exr", ".dcm"}
)
"""Pictures that we cannot decode, and that often lie beside a copy that we can."""
FAULTS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, struct.error)
"""What the decoders raise on a damaged file."""
PALE = 240
"""Ink that is nowhere darker than this would vanish on white."""
TOO_LARGE = f"The image has more than {MAX_PIXELS // 10**6} megapixels. Scale it down."

Source = Path | bytes | Image.Image

# MAX_PIXELS refuses such an image just after Pillow has warned of it.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", ".*EXIF", UserWarning)
pillow_heif.register_heif_opener(thumbnails=False)
# glibc keeps freed blocks of up to 32 MiB for the thread that used them, and returns larger ones.
Image.core.set_block_size(64 << 20)  # type: ignore[attr-defined]


def is_image(path: Path) -> bool:
    """By its extension or, failing that, by its content."""
    if path.suffix.lower() in SUFFIXES:
        return path.is_file() or not path.exists()  # a broken link is named when it is read
    try:
        if path.is_file():
            Image.open(path, formats=FORMATS).close()
    except Image.DecompressionBombError:
        return True
    except FAULTS:
        return False
    return path.is_file()


def names_an_image(cell: str) -> bool:
    return PurePosixPath(cell).suffix.lower() in SUFFIXES


def in_cell(cell: Any, folder: Path) -> bytes | Path:
    """What a table's cell holds: an image's bytes, its path from that folder, or a struct."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return cell
    if isinstance(cell, str) and cell:
        return folder / cell.replace("\\", "/")
    raise ExpertGateError("This row has no image. Give it an image's bytes or path, or drop it.")


def to_pixels(source: Source, size: int) -> Tensor:
    """[size, size, 3] bytes: the whole image, upright, squeezed into a square."""
    image = _decode(source, size).resize((size, size), Image.Resampling.BICUBIC, reducing_gap=GAP)
    return torch.from_numpy(np.array(image))


def to_image(source: Source, longest: int) -> Image.Image:
    """Upright and in RGB, with no side longer than this."""
    image = _decode(source, longest)
    image.thumbnail((longest, longest))
    return image


def to_png(pixels: Tensor, side: int = 112) -> bytes:
    image = Image.fromarray(pixels.numpy())
    image.thumbnail((side, side))
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def decoded_size(content: bytes, size: int) -> int:
    """The bytes that decoding it for this size takes, from its header. 0 if it will be refused."""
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
    """The image, not yet decoded. Whatever is wrong with it in the block becomes a message."""
    try:
        if isinstance(source, Image.Image):
            yield _checked(source)
            return
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        with Image.open(file, formats=FORMATS) as image:
            _checked(image).draft(None, (GAP * size, GAP * size))  # only a JPEG heeds it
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
    except FAULTS as error:
        raise ExpertGateError(
            f"The image cannot be read ({first_line(error)}). Replace it with a sound copy."
        ) from None


def _checked(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise ExpertGateError(TOO_LARGE)
    if max(image.size) > MAX_SIDE:
        raise ExpertGateError(f"The image has a side of over {MAX_SIDE:,} pixels. Scale it down.")
    return image


def _with_alpha(bitmap: BmpImageFile) -> Image.Image:
    """Pillow drops a plain BMP's fourth byte. It is alpha, unless it is zero throughout."""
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
        image = _eight_bit(image)
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        on_white = _on_ground(image, "white")
        is_visible = any(on_white.convert("L").histogram()[: PALE + 1])
        return on_white if is_visible else _on_ground(image, "black")
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bit(grey: Image.Image) -> Image.Image:
    """Pillow would clip it. Of 32-bit values, only the range tells which one is white."""
    values = np.asarray(grey)
    whites = {"F": (1, 255, 65535), "I": (255, 65535)}.get(grey.mode, (65535,))
    white = next((white for white in whites if values.max() <= white), None)
    if white is None or values.min() < 0:
        raise ValueError("its values are not from 0 to 1, 255 or 65,535")
    return Image.fromarray((values * np.float32(255 / white)).round().astype(np.uint8))


def _on_ground(image: Image.Image, colour: str) -> Image.Image:
    ground = Image.new("RGB", image.size, colour)
    ground.paste(image, mask=image)
    return ground
