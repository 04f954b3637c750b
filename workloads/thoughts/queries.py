"""What an expert is asked: the two latest rows of a log."""

import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workloads.base import Data, Sample
from workloads.errors import ExpertGateError, first_line
from workloads.reading.files import files_of
from workloads.reading.tables import is_table
from workloads.thoughts.cells import number
from workloads.thoughts.logs import (
    LAYOUTS,
    USUAL_NAMES,
    Stretch,
    check_names,
    finite,
    key,
    read_log,
)

SLOTS = 2048
"""A variable's name picks its place among the gates' features. Those that meet are added."""
MAX_BYTES = 1 << 20
FORM = 'Write {"rows": [EARLIER, LATEST]}, each as {NAME: NUMBER}, and perhaps "target": NAME.'
NOT_VARIABLES = {name for role in ("episode", "step") for name in (role, *USUAL_NAMES[role])}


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
    for file in files_of(source, None, lambda f: is_table(f) or _is_json(f), LAYOUTS):
        if _is_json(file):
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
        if content.removeprefix(b"\xef\xbb\xbf").lstrip()[:1] != b"{":
            return _ending(list(read_log(content, {}))[-1])
        try:
            given = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise ExpertGateError(
                f"The JSON cannot be read ({first_line(error)}). {FORM}"
            ) from None
    match given:
        case {"rows": [*_, Mapping() as earlier, Mapping() as latest], **rest} if rest.keys() <= {
            "target"
        }:
            return _from_mappings(earlier, latest, rest.get("target"))
    raise ExpertGateError(f"The query is not in the right form. {FORM}")


def gate_features(names: Sequence[str], pairs: Tensor) -> Tensor:
    """[batch, 2, variables] to [batch, 2 * SLOTS]. One row alone would not show the rules."""
    slots = torch.tensor([zlib.crc32(key(name).encode(errors="replace")) % SLOTS for name in names])
    features = torch.full((len(pairs), 2, SLOTS), torch.nan)
    return features.index_fill_(2, slots, 0).index_add_(2, slots, pairs).flatten(1)


def _is_json(file: Path) -> bool:
    return file.suffix.lower() == ".json"


def _ending(stretch: Stretch, target: str | None = None) -> Query:
    if len(stretch.values) < 2:
        raise ExpertGateError(
            "Its last row stands alone, or after a gap. Give the last two steps in a row."
        )
    return Query(stretch.names, stretch.values[-2:].clone(), target)


def _from_mappings(earlier: Mapping[Any, Any], latest: Mapping[Any, Any], target: Any) -> Query:
    names = [
        name
        for name, value in latest.items()
        if key(str(name)).replace("_", " ") not in NOT_VARIABLES and number(value) is not None
    ]
    check_names(list(map(str, names)), "The query")
    rows = [[finite(row.get(n), n, "The query") for n in names] for row in (earlier, latest)]
    return Query(list(map(str, names)), torch.tensor(rows), None if target is None else str(target))
