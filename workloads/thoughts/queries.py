"""What an expert is asked: the two latest rows of a log."""

import csv
import io
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workloads.base import Data, Sample
from workloads.errors import ExpertGateError
from workloads.reading.files import files_of
from workloads.reading.objects import is_json, opens_an_object, parse_json
from workloads.reading.tables import is_table
from workloads.thoughts.logs import LAYOUTS, MAX_VARIABLES, Stretch, key, read_log

SLOTS = 2048
"""A variable's name picks its place among the gates' features. Those that meet are added."""
MAX_BYTES = 1 << 20
FORM = 'Write {"rows": [EARLIER, LATEST]}, each as {NAME: NUMBER}, and perhaps "target": NAME.'


class Query(NamedTuple):
    names: Sequence[str]
    rows: Tensor
    """[2, variables]: the step before, and the latest."""
    target: str | None = None
    """The variable that the statement is to be about."""


def read_queries(data: Data) -> Iterator[Sample]:
    """One for the end of each episode."""
    if not isinstance(source := data.source, str | PathLike):
        yield Sample("query", lambda: source)
        return
    for file in files_of(source, None, lambda f: is_table(f) or is_json(f), LAYOUTS):
        if is_json(file):
            yield Sample(str(file), partial(Path, file))
            continue
        for episode, last in {own.episode: own for own in read_log(file, data.columns)}.items():
            yield Sample(episode, partial(_ending, last, data.columns.get("target")))


def to_query(given: Any) -> Query:
    if isinstance(given, Query):
        return given
    if isinstance(given, Path | bytes):
        if (given.stat().st_size if isinstance(given, Path) else len(given)) > MAX_BYTES:
            raise ExpertGateError("The query is over 1 MiB. Send only the last two rows.")
        content = given.read_bytes() if isinstance(given, Path) else given
        if not opens_an_object(content):
            return _only_ending(content)
        given = parse_json(content, FORM)
    match given:
        case {"rows": [_, _, *_] as rows, **rest} if rest.keys() <= {"target"}:
            if all(isinstance(row, Mapping) for row in rows):
                target = str(rest["target"]) if rest.get("target") else None
                return _only_ending(_as_csv(rows), target)
    raise ExpertGateError(f"The query is not in the right form. {FORM}")


def gate_features(names: Sequence[str], pairs: Tensor) -> Tensor:
    """[batch, 2, variables] to [batch, 2 * SLOTS]: the latest values, and how they just changed."""
    slots, features = slots_of(names), torch.full((len(pairs), 2, SLOTS), torch.nan)
    view = torch.stack([pairs[:, 1], pairs[:, 1] - pairs[:, 0]], 1).float()
    return features.index_fill_(2, slots, 0).index_add_(2, slots, view).flatten(1)


def slots_of(names: Sequence[str]) -> Tensor:
    return torch.tensor([zlib.crc32(key(name).encode(errors="replace")) % SLOTS for name in names])


def _only_ending(log: bytes, target: str | None = None) -> Query:
    *others, last = {own.episode: own for own in read_log(log, {})}.values()
    if others:
        raise ExpertGateError(
            f"The query holds {len(others) + 1} episodes. Send each as a query of its own."
        )
    return _ending(last, target)


def _ending(stretch: Stretch, target: str | None = None) -> Query:
    if len(stretch.values) < 2:
        raise ExpertGateError(
            "Its last row stands alone, or after a gap. Give the last two steps in a row."
        )
    return Query(stretch.names, stretch.values[-2:].clone(), target)


def _as_csv(rows: list[Mapping[Any, Any]]) -> bytes:
    """So that rows are read alike in either form."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    if len(names) > 2 * MAX_VARIABLES:
        raise ExpertGateError(f"The query has {len(names)} columns. Give up to {MAX_VARIABLES}.")
    table = csv.DictWriter(text := io.StringIO(), names, quoting=csv.QUOTE_ALL)
    table.writeheader()
    table.writerows(rows)
    return text.getvalue().encode(errors="replace")
