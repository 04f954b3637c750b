"""From an encoded image to the pixels that the backbone sees, alike in training and serving."""

import io
import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from workloads.errors import ExpertGateError, first_line

MAX_PIXELS = 80_000_000
GAP = 3
"""An image is shrunk the quick way while it is this many times the size that is wanted."""
# Pillow opens more than these, some by running other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM")
TOO_LARGE = f"The image has more than {MAX_PIXELS // 10**6} megapixels. Scale it down."

Source = Path | bytes | Image.Image

# MAX_PIXELS refuses such an image just after Pillow has warned of it.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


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


def _decode(source: Source, size: int) -> Image.Image:
    try:
        if isinstance(source, Image.Image):
            return _upright(_checked(source))
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        with Image.open(file, formats=FORMATS) as image:
            _checked(image).draft(None, (GAP * size, GAP * size))  # only a JPEG heeds it
            return _upright(image)
    except Image.DecompressionBombError:
        raise ExpertGateError(TOO_LARGE) from None
    except UnidentifiedImageError:
        raise ExpertGateError(
            f"This is not an image in a known format. Save it as one of {', '.join(FORMATS)}."
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise ExpertGateError(
            f"The image cannot be read ({first_line(error)}). Replace it with a sound copy."
        ) from None


def _checked(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise ExpertGateError(TOO_LARGE)
    return image


def _upright(image: Image.Image) -> Image.Image:
    return _rgb(ImageOps.exif_transpose(image))


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
