"""Refuses a path at which a result would be lost."""

import os
from pathlib import Path

from orchestrator.store.locations import PathOrUrl
from workloads.errors import ExpertGateError

SHARED = "Give an s3:// or gs:// address, or an absolute path that every node mounts."


def check_persistent(place: PathOrUrl) -> None:
    """Raise if the path is in a Ray job's temporary folder, where its relative paths lead."""
    in_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    if in_job and isinstance(place, Path) and "working_dir_files" in place.resolve().parts:
        raise ExpertGateError(
            f"{place.name} would be written in the job's temporary folder, and lost. {SHARED}",
            "invalid_option",
        )


def check_new_folder(path: Path) -> None:
    """Raise unless results can be written to this folder without mixing with other files."""
    check_persistent(path)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ExpertGateError(f"{path} is not an empty folder. Give a new one.", "invalid_option")


def check_output_file(path: Path, *suffixes: str) -> None:
    """Raise unless a file of one of these formats can be written at this path."""
    check_persistent(path)
    if path.suffix.lower() not in suffixes or path.is_dir() or not path.parent.is_dir():
        raise ExpertGateError(
            f"Cannot write to {path}. Give a FILE{suffixes[0]} in a folder that exists.",
            "invalid_option",
        )
