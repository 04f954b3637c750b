"""What an expert is asked."""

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
"""More than a query needs. A long list would take many times its size to parse."""
FORM = 'Write {"state": STATE}, and add "actions": [NAME, ...] or "next_state": STATE.'


class Query(NamedTuple):
    state: Tensor
    actions: Sequence[str] = ()
    """To predict the outcome of."""
    next_state: Tensor | None = None
    """To recover the actions that led to."""


def to_query(given: Any) -> Query:
    """From a mapping, the same as JSON, or just a state."""
    if isinstance(given, Path) and is_json(given):
        given = given.read_bytes()
    if isinstance(given, bytes) and opens_an_object(given):
        if given.count(b",") > MAX_COMMAS:
            raise unreadable("it holds too many values", FORM)
        given = parse_json(given, FORM)
    if not isinstance(given, Mapping):
        return given if isinstance(given, Query) else Query(to_state(given))
    if "state" not in given or given.keys() - Query._fields:
        raise ExpertGateError(f"The query has the keys {list(given)[:5]}. {FORM}")
    actions, after = given.get("actions", []), given.get("next_state")
    if not isinstance(actions, list | tuple) or len(actions) > MAX_ACTIONS:
        raise ExpertGateError(f"The actions are not a list of up to {MAX_ACTIONS}. {FORM}")
    return Query(
        _state(given["state"]), list(map(str, actions)), None if after is None else _state(after)
    )


def _state(given: Any) -> Tensor:
    """Text is never a path, since it may come from a request."""
    try:
        return to_state(base64.b64decode(given, validate=True) if isinstance(given, str) else given)
    except ValueError:
        raise ExpertGateError("A state in text is an image file in base64. Encode it.") from None
