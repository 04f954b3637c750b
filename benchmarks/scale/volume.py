"""Time and peak memory of the commands as a task grows."""

import io
import subprocess
import sys
import time
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import psutil
from PIL import Image

from benchmarks.accuracy.in_process import learn
from benchmarks.accuracy.streams import cifar, image_tasks
from benchmarks.tables import Row, Tables
from orchestrator import Ensemble
from orchestrator.progress import Progress, begin

SIZES = (2000, 20_000)
BACKBONE, IMAGE_SIZE = "resnet18.a1_in1k", 32
DEPTH = 1
"""Fixed, so that both sizes do the same work on each image."""
PAUSE = 0.5


def volume(data: Path, scratch: Path, progress: Progress) -> Tables:
    rows = []
    for size in SIZES:
        begin(progress, f"{size} images")
        folder, store = _write(data, scratch / str(size), size), scratch / f"store-{size}"
        Ensemble.create(store, backbone=BACKBONE, image_size=IMAGE_SIZE)
        for command in (["learn", "--depth", DEPTH], ["predict", "--output", scratch / "out.csv"]):
            measured = _run(*command, folder, "--store", store)
            rows.append({"command": command[0], "images": size} | measured)
    return {"Volume": sorted(rows, key=lambda row: row["command"])}


def discovery_volume(data: Path, scratch: Path, progress: Progress) -> Tables:
    """The hardest case: a store whose one task is the quickest kind, and knows no input."""
    learn(store := scratch / "store", image_tasks(data, ["mnist"]), progress, depth=0)
    rows = []
    for size in SIZES:
        begin(progress, f"{size} images")
        folder = _write(data, scratch / str(size), size)
        for command, output in {"predict": "out.csv", "discover": f"groups-{size}"}.items():
            measured = _run(command, folder, "--output", scratch / output, "--store", store)
            rows.append({"command": command, "images": size} | measured)
    return {"Volume: discover": rows}


def _write(data: Path, folder: Path, size: int) -> Path:
    """Class folders of CIFAR's images, each turned by its own angle so that all differ."""
    first, second, *_ = cifar(data).split(10).values()
    for number, (content, label) in enumerate(islice(cycle(first.train + second.train), size)):
        (folder / label).mkdir(parents=True, exist_ok=True)
        image = Image.open(io.BytesIO(content)).rotate(20 * number / size, Image.Resampling.BICUBIC)
        image.save(folder / label / f"{number}.jpg")
    return folder


def _run(*arguments: object) -> Row:
    command = [sys.executable, "-m", "orchestrator", *map(str, arguments)]
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
        time.sleep(PAUSE)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return {"seconds": round(time.perf_counter() - start, 1), "peak, MB": peak // 10**6}
