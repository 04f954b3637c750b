"""Queries that are written as a JSON object."""

import codecs
import json
from pathlib import Path
from typing import Any

from workloads.errors import ExpertGateError, first_line


def is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def opens_an_object(content: bytes) -> bool:
    return content.removeprefix(codecs.BOM_UTF8).lstrip()[:1] == b"{"


def parse_json(content: bytes, form: str) -> Any:
    """`form` tells the user what to write."""
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise unreadable(first_line(error), form) from None


def unreadable(cause: str, form: str) -> ExpertGateError:
    return ExpertGateError(f"The JSON cannot be read ({cause}). {form}")
