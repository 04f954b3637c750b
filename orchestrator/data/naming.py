"""Pairs each task's name with its data."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from orchestrator.store.locations import is_remote
from workloads.base import Workload
from workloads.errors import ExpertGateError, about
from workloads.spelling import option

MAX_NAME_LENGTH = 100
UNNAMED = "unnamed-"
"""The start of the name of each folder that `discover` writes."""


def name_tasks(given: Iterable[Any]) -> dict[str, Any]:
    """Map task names to data. An item is a path, `NAME=PATH` or a mapping."""
    named: dict[str, Any] = {}
    for item in flatten(given):
        if isinstance(item, Mapping) and not hasattr(item, "column_names"):
            pairs = list(item.items())
        else:  # which takes in a DatasetDict: its keys are splits, not tasks
            pairs = [_name(item)]
        for name, data in pairs:
            _check_name(name)
            if name in named:
                raise ExpertGateError(
                    f"Two tasks would be named {name!r}. Give each its own name with NAME=PATH.",
                    "invalid_option",
                )
            named[name] = data
    if not named:
        raise ExpertGateError("No data was given. Give a path for each task.", "invalid_option")
    return named


def flatten(given: Iterable[Any], has_texts: bool = False) -> Iterator[Any]:
    """Replace each list of paths by its paths. Any other list is a data set, and is left whole.

    With `has_texts`, a string in a list is a text, and never a path.
    """
    kinds = os.PathLike if has_texts else str | os.PathLike
    for item in given:
        paths = isinstance(item, list) and all(isinstance(x, kinds) for x in item)
        yield from item if paths else [item]


def sources_of(
    workload: type[Workload], inputs: Iterable[Any], text: str | Iterable[str] | None = None
) -> list[Any]:
    """List the sources of the inputs to predict. Those given as `text` come last, as one list."""
    if text is not None and not workload.takes_text:
        raise ExpertGateError(
            f"This store's workload takes no texts. Leave out {option('text')}.", "invalid_option"
        )
    texts = [] if text is None else [[text] if isinstance(text, str) else list(text)]
    return [*flatten(inputs, workload.takes_text), *texts]


def about_task(name: str) -> AbstractContextManager[None]:
    """Prefix any error in a block with the task's name."""
    return about(f"Task {name!r}")


def split_name(text: str) -> tuple[str | None, str]:
    """Split `NAME=PATH`. For a plain path, the name is None."""
    name, equals, rest = text.partition("=")
    if not equals or "/" in name or Path(text).exists():
        return None, text
    if not rest:
        raise ExpertGateError(f"{text} names no data. Write NAME=PATH.", "invalid_option")
    return name, rest


def is_dataset_name(text: str) -> bool:
    """Whether the text names a data set, such as `torchvision:MNIST`, and is not a path."""
    return bool(re.fullmatch(r"\w+:[\w-]+", text)) and not Path(text).exists()


def _check_name(name: object) -> None:
    if not (isinstance(name, str) and name.strip() and name.isprintable()):
        raise ExpertGateError(
            f"{name!r} cannot name a task. Give a name with NAME=PATH.", "invalid_option"
        )
    if len(name) > MAX_NAME_LENGTH:
        raise ExpertGateError(
            f"A task's name has at most {MAX_NAME_LENGTH} characters. "
            "Give a shorter one with NAME=PATH.",
            "invalid_option",
        )


def _name(item: Any) -> tuple[str, str]:
    if not isinstance(item, str | os.PathLike):
        raise ExpertGateError(
            f"A {type(item).__name__} has no name. Give it as {{name: data}}.", "invalid_option"
        )
    name, text = split_name(item) if isinstance(item, str) else (None, os.fspath(item))
    if name is not None:
        return name, text
    if is_dataset_name(text):
        return text.partition(":")[2], text
    path = Path(os.path.abspath(text))  # noqa: PTH100 (resolving would rename a linked folder)
    is_file = path.suffix[1:].isalpha() if is_remote(text) else path.is_file()
    return path.stem if is_file else path.name, text
