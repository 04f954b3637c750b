import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from tests.support import encoded, glyphs, shapes
from workloads.classification.images import to_pixels
from workloads.errors import ExpertGateError

PICTURE = shapes(1)[0][0].resize((60, 40))
GREY = glyphs("7", 1)[0][0]


def same(first, second):
    return torch.equal(to_pixels(first, 32), to_pixels(second, 32))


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


def test_a_black_drawing_on_a_clear_ground_is_not_a_black_square():
    drawing = Image.new("RGBA", GREY.size)
    drawing.putalpha(GREY)
    assert same(encoded(drawing), GREY.point(lambda value: 255 - value))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an image"),
        (encoded(PICTURE, "EPS"), "not an image"),
        (encoded(PICTURE, "JPEG")[:-200], "truncated"),
        (b"P5 10000 10000 255 ", "80 megapixels"),
        (b"P5 90000 90000 255 ", "80 megapixels"),
    ],
    ids=["empty", "PostScript", "torn", "large", "vast"],
)
def test_what_cannot_be_decoded_is_refused_with_the_cause(content, message):
    with pytest.raises(ExpertGateError, match=message):
        to_pixels(content, 32)
