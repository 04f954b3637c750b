"""Reads clips of consecutive frames from video files, folders of frames, or Parquet tables."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from workloads.base import Data, Sample
from workloads.errors import ExpertGateError, about
from workloads.reading.files import SHARD, Split, files_of
from workloads.reading.images import MAX_SIDE, in_cell, is_image, to_image, to_pixels
from workloads.reading.tables import Parquet, check_roles, is_parquet
from workloads.series import GAP_FACTOR
from workloads.video.decoding import all_frames, is_video
from workloads.video.network import CONTEXT, SIZE

LAYOUTS = "Give video files, folders of numbered frames, or Parquet."
USUAL_NAMES = {
    "image": ("img",),
    "frame": ("frame number", "frame index", "step"),
    "sequence": ("clip", "video", "episode"),
}


class Frame(NamedTuple):
    """One frame of a clip, which is read only when `load` is called."""

    clip: str
    name: str
    load: Callable[[], Any]


def read_clips(data: Data, split: Split) -> Iterator[tuple[str, Iterator[Tensor]]]:
    """Yield each clip's name and its [SIZE, SIZE, 3] frames. Exhaust a clip before the next."""
    files = _files(data, split)
    for file in filter(is_video, files):
        yield str(file), _decoded(file)
    for name, frames in groupby(_frames(files, data.columns), lambda frame: frame.clip):
        yield name, _pixels(frames)


def read_inputs(data: Data) -> Iterator[Sample]:
    """Yield a prediction input for each clip: a video file, or the clip's last frames."""
    if isinstance(source := data.source, bytes):
        yield Sample("video", lambda: source)
    elif isinstance(source, list):
        frames = [Frame("", f"Frame {at}", _constant(item)) for at, item in enumerate(source, 1)]
        yield Sample("frames", partial(context_frames, frames))
    else:
        files = _files(data, None)
        yield from (Sample(str(file), _constant(file)) for file in filter(is_video, files))
        for name, clip in groupby(_frames(files, data.columns), lambda frame: frame.clip):
            yield Sample(name, partial(context_frames, list(deque(clip, CONTEXT))))


def context_frames(frames: Sequence[Frame]) -> Tensor:
    """Decode the last frames of a clip to [CONTEXT, SIZE, SIZE, 3] uint8 pixels."""
    if len(frames) < CONTEXT:
        raise ExpertGateError(
            f"It takes {CONTEXT} frames to predict from, and this has {len(frames)}. "
            "Give a video, or a folder of frames."
        )
    return torch.stack(list(_pixels(frames[-CONTEXT:])))


def as_frames(images: Iterable[Image.Image]) -> Iterator[Frame]:
    """Wrap decoded images as Frames, numbered from 1."""
    return (Frame("", f"frame {at}", _constant(image)) for at, image in enumerate(images, 1))


def _files(data: Data, split: Split | None) -> list[Path]:
    check_roles(data.columns, list(USUAL_NAMES))
    return files_of(
        data.source,
        split,
        lambda file: is_video(file) or is_parquet(file) or is_image(file),
        LAYOUTS,
    )


def _decoded(file: Path) -> Iterator[Tensor]:
    with about(file):
        yield from _pixels(as_frames(all_frames(file)))


def _pixels(frames: Iterable[Frame]) -> Iterator[Tensor]:
    size = None
    for frame in frames:
        with about(frame.name):
            if not isinstance(source := frame.load(), Path | bytes | Image.Image):
                raise ExpertGateError("This is not an image. Give a PIL image, or a file's bytes.")
            image = to_image(source, MAX_SIDE)
            if image.size != (size := size or image.size):
                raise ExpertGateError(
                    "It is {}x{}, and the frames before it are {}x{}. "
                    "Give a clip's frames one size.".format(*image.size, *size)
                )
        yield to_pixels(image, SIZE)


def _frames(files: Sequence[Path], columns: Mapping[str, str]) -> Iterator[Frame]:
    folders = defaultdict(list)
    for file in files:
        if not is_video(file) and not is_parquet(file):
            folders[file.parent].append(file)
    for images in folders.values():
        yield from _in_folder(images)
    yield from _in_tables(list(map(Parquet, filter(is_parquet, files))), columns)


def _in_folder(files: Sequence[Path]) -> Iterator[Frame]:
    """Group images into clips by file name. The last number that varies is the frame number."""
    name_parts = [re.split(r"(\d+)", file.stem) for file in files]
    if len(files) > 1 and (
        unnumbered := [f for f, w in zip(files, name_parts, strict=True) if len(w) == 1]
    ):
        raise ExpertGateError(f"{unnumbered[0]} has no frame number. Number it, or move it away.")
    shared = range(-2, -min(map(len, name_parts)), -2)
    position = next((at for at in shared if len({parts[at] for parts in name_parts}) > 1), -2)
    clips: dict[str, list[tuple[int, Path]]] = defaultdict(list)
    for file, parts in zip(files, name_parts, strict=True):
        pattern = "".join([*parts[:position], "*", *parts[position + 1 :]])
        clips[pattern].append((int(parts[position]) if len(parts) > 1 else 0, file))
    for pattern, frames in clips.items():
        name = str(files[0].parent / pattern if len(clips) > 1 else files[0].parent)
        _check_consecutive(name, sorted(number for number, _ in frames))
        yield from (Frame(name, str(file), _constant(file)) for _, file in sorted(frames))


def _in_tables(tables: Sequence[Parquet], columns: Mapping[str, str]) -> Iterator[Frame]:
    """Yield frames in order, across shards. Only rows that arrive out of order are buffered."""
    numbers: dict[str, list[int]] = defaultdict(list)
    for table in tables:
        for clip, number, _ in _rows(table, columns, images=False):
            numbers[clip].append(number)
    for clip, clip_numbers in numbers.items():
        clip_numbers.sort()
        _check_consecutive(clip, clip_numbers)
    expected = deque(
        (clip, number) for clip, clip_numbers in numbers.items() for number in clip_numbers
    )
    buffered = {}
    for table in tables:
        for clip, number, cell in _rows(table, columns, images=True):
            load = partial(in_cell, cell, table.path.parent)
            buffered[clip, number] = Frame(clip, f"{clip}, frame {number}", load)
            while expected and expected[0] in buffered:
                yield buffered.pop(expected.popleft())


def _rows(
    table: Parquet, columns: Mapping[str, str], images: bool
) -> Iterator[tuple[str, int, Any]]:
    image, frame = (table.need(role, columns, USUAL_NAMES[role]) for role in ("image", "frame"))
    sequence = table.find("sequence", columns, USUAL_NAMES["sequence"])
    wanted = [frame, frame if sequence is None else sequence, image if images else frame]
    stem = table.path.with_name(SHARD.sub("", table.path.name))
    for place, (number, name, cell) in table.rows(wanted):
        if not isinstance(number, int | float) or number % 1 != 0:
            raise ExpertGateError(f"{place} has the frame number {number!r}. Give a whole number.")
        yield str(stem) if sequence is None else f"{stem}#{name}", int(number), cell


def _check_consecutive(clip: str, numbers: Sequence[int]) -> None:
    steps = [after - before for before, after in pairwise(numbers)]
    median_step = median_low(steps or [0])
    for number, step in zip(numbers, steps, strict=False):
        if step == 0:
            raise ExpertGateError(f"{clip} has frame {number} twice. Keep each clip apart.")
        if median_step and step > GAP_FACTOR * median_step:
            raise ExpertGateError(
                f"{clip} has a gap: after frame {number} comes {number + step}. "
                "Add the missing frames, or make two clips of it."
            )


def _constant(item: Any) -> Callable[[], Any]:
    return lambda: item
