"""Drawn tasks, and short ways to run the product."""

import io
import json
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest
import requests
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from orchestrator.context import Context
from orchestrator.learning.backends import local_backend
from orchestrator.learning.confirmation import decline
from orchestrator.learning.options import LearnOptions
from orchestrator.learning.pipeline import learn_tasks
from orchestrator.progress import silent
from orchestrator.store.bucket import Bucket
from orchestrator.store.store import Store
from workloads.classification.demo import draw_glyph, draw_shape

EXPERTGATE = str(Path(sys.executable).with_name("expertgate"))
KEY = "a key for tests"
MARKUP = "<img src=x onerror=document.body.remove()>"


def draw_stripes(angle, rng):
    y, x = np.mgrid[:48, :48]
    turn = np.radians(int(angle) + rng.uniform(-5, 5))
    wave = np.sin((x * np.cos(turn) + y * np.sin(turn)) * rng.uniform(0.5, 0.9) + rng.uniform(0, 6))
    tint = np.array([rng.uniform(60, 127) for _ in "rgb"])
    return Image.fromarray(((wave[..., None] + 1) * tint).astype("uint8"))


def drawn(draw, classes, each=20, seed=0):
    rng = random.Random(seed)
    return [(draw(name, rng), name) for name in classes for _ in range(each)]


def glyphs(characters, each=20, seed=0):
    return drawn(draw_glyph, characters, each, seed)


def shapes(each=20, seed=0):
    return drawn(draw_shape, ["triangle", "circle"], each, seed)


def stars(each=20, seed=0):
    return drawn(draw_shape, ["star"], each, seed)


def stripes(each=20, seed=0):
    return drawn(draw_stripes, ["0", "45", "90"], each, seed)


def draw_waves(colour, rng):
    """Concentric rings: fine and red, or broad and blue."""
    y, x = np.mgrid[:48, :48]
    radius = np.hypot(x - rng.uniform(20, 28), y - rng.uniform(20, 28))
    wave = np.sin(radius * (1.2 if colour == "red" else 0.5) + rng.uniform(0, 1)) > 0
    inks = {"red": ([230, 20, 20], [255, 255, 255]), "blue": ([20, 20, 230], [250, 230, 40])}
    return Image.fromarray(np.where(wave[..., None], *inks[colour]).astype("uint8"))


def waves(colours, each=20, seed=0):
    return drawn(draw_waves, colours, each, seed)


def write_folders(root, pairs):
    for number, (image, label) in enumerate(pairs):
        (root / label).mkdir(parents=True, exist_ok=True)
        image.save(root / label / f"{number}.png")
    return root


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def files_of(pairs):
    return [encoded(image) for image, _ in pairs]


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def agree(loss):
    """The `confirm` of a test that means to learn a look-alike task."""
    return True


def learned_record(
    root, name, data, confirm=decline, progress=silent, namespace="default", **options
):
    """`learn` with all of its checks, but with the gates and the training in this process."""
    context, options = (
        Context(root, progress=progress, namespace=namespace),
        LearnOptions(**options),
    )
    [record] = learn_tasks(context, {name: data}, options, confirm, start_backend=local_backend)
    return record


def learn_here(root, name, *arguments, **options):
    learned_record(root, name, *arguments, **options)
    return Store(root, options.get("namespace", "default")).snapshot().task(name)


extend_here = partial(learned_record, extend=True)


def run(*arguments, **options):
    """The installed command, in a new process."""
    command = [EXPERTGATE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=1200, **options)


@contextmanager
def serving():
    """The URL of `expertgate serve`, in a new process."""
    command = [EXPERTGATE, "serve", "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            yield json.loads(server.stdout.readline())["url"]
        finally:
            server.terminate()  # a background job ignores SIGINT


@contextmanager
def steady_load(url, images, clients, pause, key=KEY):
    """Gives the list of (index of the image, reply), as it grows."""
    replies, stop = [], threading.Event()
    headers = {"Authorization": f"Bearer {key}"}

    def client():
        for index, image in cycle(enumerate(images)):
            reply = requests.post(
                f"{url}/predict?reject=false", image, headers=headers, timeout=300
            )
            replies.append((index, reply))
            if stop.wait(pause):
                return

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client) for _ in range(clients)]
        try:
            yield replies
        finally:
            stop.set()
    for each in running:
        each.result()


def json_lines(result):
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def file_of(root, task, part="expert"):
    return root / "files" / f"{getattr(task, part)}.safetensors"


def eventually(condition, seconds=300, pause=0.5):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(pause)


def scrape(url):
    """{metric: {its labels' values: value}}"""
    text = requests.get(f"{url}/metrics", headers={"Authorization": f"Bearer {KEY}"}, timeout=300)
    found = defaultdict(dict)
    for family in text_string_to_metric_families(text.text):
        for name, labels, value, *_ in family.samples:
            found[name.removeprefix("expertgate_")][tuple(labels.values())] = value
    return found


def installed(found, name):
    if not found:
        assert not os.environ.get("CI"), f"CI must install {name}"
        pytest.skip(f"{name} is not installed; see docs/development.md")
    return found


def program(name):
    return installed(shutil.which(name), name)


def upload(folder, url):
    bucket = Bucket(url)
    for path in filter(Path.is_file, folder.rglob("*")):
        bucket.write(str(path.relative_to(folder)), path)
    return url
