"""Parses the queries that a factors expert answers."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from workloads.errors import ExpertGateError
from workloads.factors.states import to_state
from workloads.reading.objects import is_json, opens_an_object, parse_json, unreadable

MAX_ACTIONS = 1000
MAX_COMMAS = 4000
"""Bounds a JSON query, since parsing a long list takes many times its size in memory."""
FORMAT_HINT = 'Write {"state": STATE}, and add "actions": [NAME, ...] or "next_state": STATE.'


class Query(NamedTuple):
    """A state, with optional questions about it."""

    state: Tensor
    actions: Sequence[str] = ()
    """Predict the state after these actions."""
    next_state: Tensor | None = None
    """Infer the actions that lead to this state."""


def to_query(given: Any) -> Query:
    """Parse a query from a mapping, from JSON in bytes or a file, or from a bare state."""
    if isinstance(given, Path) and is_json(given):
        given = given.read_bytes()
    if isinstance(given, bytes) and opens_an_object(given):
        if given.count(b",") > MAX_COMMAS:
            raise unreadable("it holds too many values", FORMAT_HINT)
        given = parse_json(given, FORMAT_HINT)
    if not isinstance(given, Mapping):
        return given if isinstance(given, Query) else Query(to_state(given))
    if "state" not in given or given.keys() - Query._fields:
        raise ExpertGateError(f"The query has the keys {list(given)[:5]}. {FORMAT_HINT}")
    actions, after = given.get("actions", []), given.get("next_state")
    if not isinstance(actions, list | tuple) or len(actions) > MAX_ACTIONS:
        raise ExpertGateError(f"The actions are not a list of up to {MAX_ACTIONS}. {FORMAT_HINT}")
    return Query(
        _state(given["state"]), list(map(str, actions)), None if after is None else _state(after)
    )


def _state(given: Any) -> Tensor:
    """Parse a state. A string is base64, never a path, since it may come from an HTTP request."""
    try:
        return to_state(base64.b64decode(given, validate=True) if isinstance(given, str) else given)
    except ValueError:
        raise ExpertGateError("A state in text is an image file in base64. Encode it.") from None
