"""Where files are kept: a folder, or a prefix in a bucket."""

import os
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from workloads.errors import ExpertGateError

Location = str | os.PathLike[str]
"""A path or a bucket's URL, as a user gives it."""
PathOrUrl = Path | str
"""An absolute path, or a bucket's URL with no closing slash."""

SCHEMES = ("s3://", "gs://")


class FileInfo(NamedTuple):
    """A file's entry in a listing."""

    size: int
    written: datetime
    etag: str | None = None


def is_remote(location: object) -> bool:
    """Whether a location is a URL."""
    return isinstance(location, str) and "://" in location


def resolve(location: Location) -> PathOrUrl:
    """Normalise a location, and refuse a URL that is not a bucket."""
    if not (isinstance(location, str) and is_remote(location)):
        return Path(location).expanduser().resolve()
    if not location.startswith(SCHEMES):
        raise ExpertGateError(
            f"{location} is neither a path nor a bucket. Give a path, or an s3:// or gs:// URL.",
            "invalid_option",
        )
    return location.rstrip("/")
