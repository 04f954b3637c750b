"""Three synthetic scenes, each a moving texture with its own colours and velocity."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import av
import numpy as np
from PIL import Image
from scipy import ndimage

from workloads.base import Demo
from workloads.video.network import SIZE

SCENES = {
    "sea": ((20, 60, 130), (170, 220, 240), (0, 1.5)),
    "lava": ((60, 10, 10), (250, 170, 40), (2, 0)),
    "meadow": ((20, 80, 20), (210, 230, 110), (-1, -2)),
}
"""Each scene's dark colour, light colour, and velocity in pixels per frame (down, right)."""


def render_scene(scene: str, frames: int, seed: int) -> Iterator[Image.Image]:
    """Yield the frames of one of SCENES. The seed determines its texture."""
    dark, light, speed = map(np.array, SCENES[scene])
    noise = np.random.default_rng(seed).normal(size=(4 * SIZE, 4 * SIZE))
    texture = ndimage.gaussian_filter(noise, 2.5, mode="wrap")
    for frame in range(frames):
        view = ndimage.shift(texture, speed * frame, order=1, mode="grid-wrap")[:SIZE, :SIZE]
        shade = (1 + np.tanh(view / texture.std())[..., None]) / 2
        yield Image.fromarray((dark + shade * (light - dark)).astype(np.uint8))


def write_video(path: Path, frames: Iterable[Image.Image]) -> Path:
    """Encode SIZE x SIZE frames as H.264, and return the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("h264", 10, {"crf": "12"}, width=SIZE, height=SIZE)
        for image in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.array(image))))
        container.mux(stream.encode())
    return path


def write_demo(folder: Path) -> Demo:
    """Write a training video and a test video for each scene."""
    for scene in SCENES:
        write_video(folder / scene / "train.mp4", render_scene(scene, 120, seed=0))
        example = write_video(folder / scene / "test.mp4", render_scene(scene, 30, seed=1))
    return Demo({}, {scene: folder / scene for scene in SCENES}, example)
