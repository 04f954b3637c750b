"""Pairs each task's name with its data, and says how to read it."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from orchestrator.store.places import is_remote
from workloads.base import Workload
from workloads.errors import ExpertGateError, about
from workloads.settings import Names, Settings

MAX_NAME_LENGTH = 100


class ReadOptions(Settings):
    """What a user may say about the layout of their data. `workloads.base.Data` explains each."""

    columns: dict[str, str] | None = None
    exclude: Names = ()
    as_class: Names = ()
    images: str | Path | None = None

    def check_heeded(self, workload: type[Workload]) -> None:
        for option in ("exclude", "as_class", "images"):
            if getattr(self, option) and option not in workload.layout_options:
                raise ExpertGateError(
                    f"This workload has no use for --{option.replace('_', '-')}. Leave it out."
                )


def name_tasks(given: Iterable[Any]) -> dict[str, Any]:
    """Each item is a path, whose last part names the task; `NAME=PATH`; or `{name: data}`."""
    named: dict[str, Any] = {}
    for item in spread(given):
        for name, data in item.items() if isinstance(item, Mapping) else [_name(item)]:
            if not (isinstance(name, str) and name.strip() and name.isprintable()):
                raise ExpertGateError(f"{name!r} cannot name a task. Give a name with NAME=PATH.")
            if len(name) > MAX_NAME_LENGTH:
                raise ExpertGateError(
                    f"A task's name has at most {MAX_NAME_LENGTH} characters. "
                    "Give a shorter one with NAME=PATH."
                )
            if name in named:
                raise ExpertGateError(
                    f"Two tasks would be named {name!r}. Give each its own name with NAME=PATH."
                )
            named[name] = data
    if not named:
        raise ExpertGateError("No data was given. Give a path for each task.")
    return named


def spread(given: Iterable[Any]) -> Iterator[Any]:
    """Let a list of paths stand for those paths."""
    for item in given:
        paths = isinstance(item, list) and all(isinstance(x, str | os.PathLike) for x in item)
        yield from item if paths else [item]


def concerning(name: str) -> AbstractContextManager[None]:
    return about(f"Task {name!r}")


def split_name(text: str) -> tuple[str | None, str]:
    """`NAME=PATH` as its parts, or a path with no name."""
    name, equals, rest = text.partition("=")
    if not equals or "/" in name or Path(text).exists():
        return None, text
    if not rest:
        raise ExpertGateError(f"{text} names no data. Write NAME=PATH.")
    return name, rest


def is_named(text: str) -> bool:
    """Whether it is no path but a name that a workload may know, such as `torchvision:MNIST`."""
    return bool(re.fullmatch(r"\w+:[\w-]+", text)) and not Path(text).exists()


def _name(item: Any) -> tuple[str, str]:
    if not isinstance(item, str | os.PathLike):
        raise ExpertGateError(f"A {type(item).__name__} has no name. Give it as {{name: data}}.")
    name, text = split_name(item) if isinstance(item, str) else (None, os.fspath(item))
    if name is not None:
        return name, text
    if is_named(text):
        return text.partition(":")[2], text
    path = Path(os.path.abspath(text))  # noqa: PTH100 (resolving would rename a linked folder)
    is_file = path.suffix[1:].isalpha() if is_remote(text) else path.is_file()
    return path.stem if is_file else path.name, text
