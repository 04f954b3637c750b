"""The kinds of input that are swept, as files. No default was chosen on any of them."""

import io
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from benchmarks.accuracy.streams import Pairs, pacs
from benchmarks.text.streams import read_task
from workloads.base import Json
from workloads.registry import find_workload

PHOTO = (4000, 3000)
EXTENSION = 50


class Inputs(NamedTuple):
    workload: str
    settings: Json
    tasks: dict[str, Path]
    """Each with a training and a test split."""
    files: list[Path]
    """Inputs to predict."""
    extension: Path | None = None
    """More samples of the first task."""


def images(data: Path, folder: Path, size: int, every: int = 1) -> Inputs:
    styles = pacs(data)
    tasks = {name: styles[name] for name in ("photo", "sketch")}
    return _classes(
        "classification",
        {"image_size": size},
        folder,
        {name: (task.train[::every], task.test[::every]) for name, task in tasks.items()},
        styles["art_painting"].train,
        ".jpg",
    )


def photos(data: Path, folder: Path) -> Inputs:
    """Enlarged, with noise that gives them the file size of a camera's."""
    noise, task = Image.effect_noise(PHOTO, 64).convert("RGB"), pacs(data)["photo"]

    def enlarged(pairs: Pairs) -> Pairs:
        return [(_jpeg(Image.open(io.BytesIO(x)).convert("RGB"), noise), y) for x, y in pairs]

    splits = enlarged(task.slice(0, 0.2).train), enlarged(task.test[::4])
    more = enlarged(task.slice(0.2, 0.3).train)
    return _classes("classification", {"image_size": 112}, folder, {"photo": splits}, more, ".jpg")


def texts(data: Path, folder: Path) -> Inputs:
    tasks = {name: read_task(data / "text" / "other" / name) for name in ("trec", "sst2")}
    splits = {name: (own.slice(0, 0.2).train, own.test[:500]) for name, own in tasks.items()}
    return _classes("text", {}, folder, splits, tasks["trec"].slice(0.2, 1).train, ".txt")


def demo(data: Path, folder: Path, workload: str) -> Inputs:
    made = find_workload(workload).demo(folder)
    return Inputs(workload, made.settings, dict(islice(made.tasks.items(), 1)), [made.example] * 64)


KINDS: dict[str, Callable[[Path, Path], Inputs]] = {
    "112 px": partial(images, size=112),
    "224 px": partial(images, size=224, every=3),
    "12 MP": photos,
    "text": texts,
    **{name: partial(demo, workload=name) for name in ("video", "factors", "thoughts")},
}


def _classes(
    workload: str,
    settings: Json,
    folder: Path,
    tasks: dict[str, tuple[Pairs, Pairs]],
    more: Pairs,
    suffix: str,
) -> Inputs:
    files = []
    for name, (train, test) in tasks.items():
        _write(folder / name / "train", train, suffix)
        files += _write(folder / name / "test", test, suffix)
    _write(folder / "more", more[:: max(1, len(more) // EXTENSION)][:EXTENSION], suffix)
    return Inputs(workload, settings, {n: folder / n for n in tasks}, files, folder / "more")


def _write(folder: Path, pairs: Iterable[tuple[bytes, str]], suffix: str) -> list[Path]:
    paths = []
    for number, (content, label) in enumerate(pairs):
        (folder / label).mkdir(parents=True, exist_ok=True)
        paths.append(path := folder / label / f"{number}{suffix}")
        path.write_bytes(content)
    return paths


def _jpeg(image: Image.Image, noise: Image.Image) -> bytes:
    Image.blend(image.resize(PHOTO), noise, 0.1).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()
