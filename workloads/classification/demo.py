"""Small tasks that need no download: scikit-learn's handwritten digits, and drawn images."""

import cmath
import math
import random
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from PIL import Image, ImageDraw, ImageFilter, ImageFont

from workloads.base import Demo
from workloads.reading.images import to_file

SIDE = 56
PER_CLASS = 30
SHAPES = {"triangle": 3, "square": 4, "hexagon": 6, "circle": 40}
STARS = {"star": 5, "sunburst": 12}
"""Shapes that no task learns at first, with their numbers of points."""

Labelled = tuple[Image.Image, str]


def write_demo(folder: Path) -> Demo:
    """Write three tasks. `display` follows `handwritten`, so that it can transfer from it.

    Its letters look like digits, so that it needs an adapter.
    """
    rng = random.Random(0)
    tasks = {
        "shapes": _draw(draw_shape, SHAPES, rng),
        "handwritten": _handwritten_digits(rng),
        "display": _draw(draw_glyph, "0123456789BOS", rng),
    }
    for name, images in tasks.items():
        for number, (image, label) in enumerate(images):
            split = "test" if number % PER_CLASS >= PER_CLASS * 0.8 else "train"
            path = folder / name / split / label / f"{number % PER_CLASS}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            image.save(path)
    example = folder / "handwritten" / "test" / "0" / f"{PER_CLASS - 1}.png"
    unseen = {
        name: [to_file(draw_shape(name, rng)).content for _ in range(PER_CLASS)] for name in STARS
    }
    return Demo({"image_size": SIDE}, {name: folder / name for name in tasks}, example, unseen)


def draw_shape(name: str, rng: random.Random) -> Image.Image:
    """Draw one of SHAPES or STARS with a random position, size, rotation and colours."""
    background, foreground = (
        [rng.randint(*limits) for _ in "rgb"] for limits in [(150, 255), (0, 130)]
    )
    image = Image.new("RGB", (4 * SIDE, 4 * SIDE), tuple(background))
    x, y, radius = (SIDE * rng.uniform(*limits) for limits in [(1.7, 2.3), (1.7, 2.3), (1.1, 1.6)])
    draw, turn = ImageDraw.Draw(image), rng.uniform(0, 360)
    if name in SHAPES:
        draw.regular_polygon((x, y, radius), SHAPES[name], turn, fill=tuple(foreground))
    else:
        corners = (
            complex(x, y)
            + cmath.rect(radius / (1 + 1.5 * (n % 2)), turn + n * math.pi / STARS[name])
            for n in range(2 * STARS[name])
        )
        draw.polygon([(corner.real, corner.imag) for corner in corners], tuple(foreground))
    return image.reduce(4)


def draw_glyph(character: str, rng: random.Random) -> Image.Image:
    """Draw a light character on black, randomly tilted and blurred, at 8 x 8 pixels."""
    image = Image.new("L", (SIDE, SIDE))
    ImageDraw.Draw(image).text(
        (SIDE / 2 + rng.uniform(-4, 4), SIDE / 2 + rng.uniform(-3, 3)),
        character,
        fill=rng.randint(180, 255),
        font=ImageFont.load_default(rng.randint(48, 64)),
        anchor="mm",
        stroke_width=rng.randint(0, 2),
    )
    image = image.rotate(rng.uniform(-25, 25), Image.Resampling.BICUBIC)
    return image.filter(ImageFilter.GaussianBlur(rng.uniform(1, 3))).reduce(SIDE // 8)


def _draw(
    draw: Callable[[str, random.Random], Image.Image], classes: Iterable[str], rng: random.Random
) -> Iterator[Labelled]:
    return ((draw(name, rng), name) for name in classes for _ in range(PER_CLASS))


def _handwritten_digits(rng: random.Random) -> Iterator[Labelled]:
    """Alpaydin and Kaynak's Optical Recognition of Handwritten Digits, at 8 x 8 pixels.

    They are tilted, so that a head alone errs and there is an adapter to pass on.
    """
    from sklearn.datasets import load_digits  # slow to import, and wanted only here

    digits = load_digits()
    for digit in range(10):
        for pixels in rng.sample(list(digits.images[digits.target == digit]), PER_CLASS):
            image = Image.fromarray((pixels * 255 / 16).astype("uint8"))
            yield image.rotate(rng.uniform(-15, 15), Image.Resampling.BICUBIC), str(digit)
