"""Parses queries that are written as JSON objects."""

import codecs
import json
from pathlib import Path
from typing import Any

from workloads.errors import ExpertGateError, first_line


def is_json(path: Path) -> bool:
    """Whether a path has the extension `.json`."""
    return path.suffix.lower() == ".json"


def opens_an_object(content: bytes) -> bool:
    """Whether the bytes start like a JSON object."""
    return content.removeprefix(codecs.BOM_UTF8).lstrip()[:1] == b"{"


def parse_json(content: bytes, form: str) -> Any:
    """Parse JSON. `form` describes the expected content, for the error message."""
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise unreadable(first_line(error), form) from None


def unreadable(cause: str, form: str) -> ExpertGateError:
    """Build the error for invalid JSON. `form` describes the expected content."""
    return ExpertGateError(f"The JSON cannot be read ({cause}). {form}")
