import random

import numpy as np
import pytest
from PIL import Image, ImageDraw
from playwright.sync_api import expect

from orchestrator import Ensemble
from tests.orchestrator.serving.in_process import server_of
from tests.support import drawn, encoded, learn_here, shapes
from workloads.pictures import decode_png

SIDE = 48


def draw_object(name, rng, centre=None):
    """A small grey shape on a grey ground, so that any colour in a heat map is heat."""
    image = Image.new("L", (4 * SIDE, 4 * SIDE), rng.randint(170, 230))
    x, y = centre or (rng.uniform(10, 38), rng.uniform(10, 38))
    sides = {"triangle": 3, "disc": 40}[name]
    ImageDraw.Draw(image).regular_polygon((4 * x, 4 * y, 36), sides, fill=rng.randint(0, 60))
    return image.reduce(4)


@pytest.mark.parametrize("depth", [0, 2])
def test_the_heat_lands_on_the_object(blank, depth):
    learn_here(blank, "objects", drawn(draw_object, ["triangle", "disc"], 40), depth=depth)
    ensemble, rng = Ensemble.open(blank), random.Random(1)
    for name, centre in [("triangle", (13, 13)), ("disc", (35, 13)), ("triangle", (33, 35))]:
        image = draw_object(name, rng, centre)
        [record] = ensemble.predict(image, pictures=True, reject=False)
        red, green, _ = decode_png(record["pictures"]["heat_map"]).float().unbind(2)
        y, x = np.unravel_index(int((red - green).argmax()), red.shape)
        assert (record["label"], np.hypot(x - centre[0], y - centre[1]) < 12) == (name, True)
    assert "pictures" not in ensemble.predict(image, reject=False)[0]


def test_the_page_draws_one_on_request(learned, page):
    with server_of(learned) as server:
        page.goto(server.url)
        expect(page.locator("#tasks details")).to_have_count(3)
        upload = {"name": "a.png", "mimeType": "image/png", "buffer": encoded(shapes(1)[0][0])}
        page.locator("#files").set_input_files(upload)
        page.get_by_role("button", name="Show the evidence").click()
        expect(page.get_by_alt_text("heat_map")).to_have_js_property("naturalWidth", SIDE)
