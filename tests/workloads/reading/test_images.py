import random
import struct
from contextlib import suppress

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from tests.support import encoded, glyphs, shapes
from workloads.errors import ExpertGateError
from workloads.reading.images import FORMATS, to_pixels

PICTURE = shapes(1)[0][0].resize((60, 40))
GREY = glyphs("7", 1)[0][0]


def same(first, second):
    return torch.equal(to_pixels(first, 32), to_pixels(second, 32))


def bitmap(image):
    """A 32-bit BMP with the old header, which does not say what the fourth byte is."""
    body = encoded(image, "DIB")
    return b"BM" + struct.pack("<III", 14 + len(body), 0, 14 + 40) + body


def test_a_file_its_bytes_and_a_pil_image_give_the_same_pixels(tmp_path):
    PICTURE.save(path := tmp_path / "wrong.jpg", "PNG")
    assert same(path, PICTURE)
    assert same(encoded(PICTURE), PICTURE)


def test_exif_orientation_is_applied():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    assert same(encoded(PICTURE.transpose(Image.Transpose.ROTATE_90), exif=exif), PICTURE)


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_sixteen_bit_grey_is_its_eight_bit_twin(format):
    assert same(encoded(Image.fromarray(np.asarray(GREY).astype("uint16") * 257), format), GREY)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "BMP", "old BMP"])
def test_a_black_drawing_on_a_clear_ground_is_not_a_black_square(format):
    drawing = Image.new("RGBA", GREY.size)
    drawing.putalpha(GREY)
    file = bitmap(drawing) if format == "old BMP" else encoded(drawing, format)
    assert same(file, GREY.point(lambda value: 255 - value))


def test_a_bitmaps_unused_fourth_byte_does_not_make_it_clear():
    (padded := PICTURE.copy()).putalpha(0)
    assert same(bitmap(padded), PICTURE)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an image"),
        (encoded(PICTURE, "EPS"), "not an image"),
        (encoded(PICTURE, "JPEG")[:-200], "truncated"),
        (b"P5 10000 10000 255 ", "80 megapixels"),
        (b"P5 90000 90000 255 ", "80 megapixels"),
        (b"P5 1 9000000 255 ", "a side of over 100,000"),
        (encoded(Image.new("F", (4, 4), -3), "TIFF"), "values are not from 0"),
    ],
    ids=["empty", "PostScript", "torn", "large", "vast", "long", "negative"],
)
def test_what_cannot_be_decoded_is_refused_with_the_cause(content, message):
    with pytest.raises(ExpertGateError, match=message):
        to_pixels(content, 32)


def alike(first, second):
    return (to_pixels(first, 32).float() - to_pixels(second, 32)).abs().mean() < 4


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_gives_the_picture(format):
    assert alike(encoded(PICTURE, format), PICTURE)


@pytest.mark.parametrize("format", ["JPEG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_a_turned_photo_is_set_upright_once(format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    turned = PICTURE.transpose(Image.Transpose.ROTATE_90)
    assert alike(encoded(turned, format, exif=exif.tobytes()), PICTURE)


@pytest.mark.parametrize(
    ("mode", "format"),
    [("L", "JPEG"), ("1", "TIFF"), ("P", "PNG"), ("CMYK", "JPEG"), ("CMYK", "TIFF"), ("LA", "PNG")],
)
def test_every_mode_gives_the_picture(mode, format):
    drawing = GREY.resize((64, 64)).point(lambda value: 255 * (value > 90))
    assert alike(encoded(drawing.convert(mode), format), drawing)


@pytest.mark.parametrize(("kind", "white"), [("float32", 1), ("float32", 255), ("int32", 65535)])
def test_thirty_two_bit_grey_is_its_eight_bit_twin(kind, white):
    assert same(
        encoded(Image.fromarray((np.asarray(GREY) / 255 * white).astype(kind)), "TIFF"), GREY
    )


def test_a_white_drawing_on_a_clear_ground_is_not_a_white_square():
    drawing = Image.new("RGBA", GREY.size, "white")
    drawing.putalpha(GREY)
    assert same(encoded(drawing), GREY)


def test_a_palettes_clear_colour_is_a_white_ground():
    drawing = GREY.point(lambda value: value > 90)
    drawing.putpalette([0, 0, 0] * 2)
    assert same(encoded(drawing, "GIF", transparency=0), GREY.point(lambda v: 255 * (v <= 90)))


@pytest.mark.parametrize("size", [(1, 1), (60_000, 2), (2, 60_000)])
def test_any_shape_fills_the_square(size):
    assert same(encoded(Image.new("RGB", size, "teal")), Image.new("RGB", (32, 32), "teal"))


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("format", FORMATS)
def test_a_damaged_file_gives_pixels_or_a_message_and_a_torn_one_a_message(format):
    sound, rng = encoded(PICTURE, format), random.Random(0)
    for _ in range(60):
        content = bytearray(sound)
        content[rng.randrange(min(len(content), 400))] = rng.randrange(256)
        with suppress(ExpertGateError):
            assert to_pixels(bytes(content), 8).shape == (8, 8, 3)
    with pytest.raises(ExpertGateError):
        to_pixels(sound[: len(sound) * 3 // 4], 1)
