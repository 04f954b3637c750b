"""Parses the queries that a thoughts expert answers, and computes their gate features."""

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
from workloads.thoughts.logs import LAYOUTS, MAX_VARIABLES, Segment, name_key, read_log

BUCKETS = 2048
"""Names are hashed to this many gate features (the hashing trick). Collisions are summed."""
MAX_BYTES = 1 << 20
FORMAT_HINT = (
    'Write {"rows": [EARLIER, LATEST]}, each as {NAME: NUMBER}, and perhaps "target": NAME.'
)


class Query(NamedTuple):
    """The last two steps of a time series."""

    names: Sequence[str]
    rows: Tensor
    """[2, variables]: the step before, and the latest."""
    target: str | None = None
    """The variable that the statement is to be about."""


def read_queries(data: Data) -> Iterator[Sample]:
    """Yield a query for each JSON file, and for the end of each episode in each table."""
    if not isinstance(source := data.source, str | PathLike):
        yield Sample("query", lambda: source)
        return
    for file in files_of(source, None, lambda f: is_table(f) or is_json(f), LAYOUTS):
        if is_json(file):
            yield Sample(str(file), partial(Path, file))
            continue
        for episode, last in {
            segment.episode: segment for segment in read_log(file, data.columns)
        }.items():
            yield Sample(episode, partial(_query_from_segment, last, data.columns.get("target")))


def to_query(given: Any) -> Query:
    """Parse a query from a mapping, or from JSON or CSV in bytes or a file."""
    if isinstance(given, Query):
        return given
    if isinstance(given, Path | bytes):
        if (given.stat().st_size if isinstance(given, Path) else len(given)) > MAX_BYTES:
            raise ExpertGateError("The query is over 1 MiB. Send only the last two rows.")
        content = given.read_bytes() if isinstance(given, Path) else given
        if not opens_an_object(content):
            return _query_from_table(content)
        given = parse_json(content, FORMAT_HINT)
    match given:
        case {"rows": [_, _, *_] as rows, **rest} if rest.keys() <= {"target"}:
            if all(isinstance(row, Mapping) for row in rows):
                target = str(rest["target"]) if rest.get("target") else None
                return _query_from_table(_as_csv(rows), target)
    raise ExpertGateError(f"The query is not in the right form. {FORMAT_HINT}")


def gate_features(names: Sequence[str], pairs: Tensor) -> Tensor:
    """Hash the latest values and their changes: [batch, 2, variables] to [batch, 2 * BUCKETS].

    Buckets that no variable uses are NaN, which the gate takes as absent.
    """
    buckets, features = hash_buckets(names), torch.full((len(pairs), 2, BUCKETS), torch.nan)
    values = torch.stack([pairs[:, 1], pairs[:, 1] - pairs[:, 0]], 1).float()
    return features.index_fill_(2, buckets, 0).index_add_(2, buckets, values).flatten(1)


def hash_buckets(names: Sequence[str]) -> Tensor:
    """Return each variable's hash bucket."""
    return torch.tensor(
        [zlib.crc32(name_key(name).encode(errors="replace")) % BUCKETS for name in names]
    )


def _query_from_table(log: bytes, target: str | None = None) -> Query:
    *others, last = {segment.episode: segment for segment in read_log(log, {})}.values()
    if others:
        raise ExpertGateError(
            f"The query holds {len(others) + 1} episodes. Send each as a query of its own."
        )
    return _query_from_segment(last, target)


def _query_from_segment(segment: Segment, target: str | None = None) -> Query:
    if len(segment.values) < 2:
        raise ExpertGateError(
            "Its last row is the only one, or comes after a gap. Give two consecutive steps."
        )
    return Query(segment.names, segment.values[-2:].clone(), target)


def _as_csv(rows: list[Mapping[Any, Any]]) -> bytes:
    """Write JSON rows as CSV, so that both formats go through one parser."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    if len(names) > 2 * MAX_VARIABLES:
        raise ExpertGateError(f"The query has {len(names)} columns. Give up to {MAX_VARIABLES}.")
    table = csv.DictWriter(text := io.StringIO(), names, quoting=csv.QUOTE_ALL)
    table.writeheader()
    table.writerows(rows)
    return text.getvalue().encode(errors="replace")
