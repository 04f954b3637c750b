"""Refuses a place where a result would be lost, or that other nodes cannot read."""

import os
from pathlib import Path

from orchestrator.store.places import Place
from workloads.errors import ExpertGateError

SHARED = "Give an s3:// or gs:// address, or an absolute path that every node mounts."


def check_lasting(place: Place) -> None:
    """A Ray job runs in a temporary folder, which is where its relative paths lead."""
    in_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    if in_job and isinstance(place, Path) and "working_dir_files" in place.resolve().parts:
        raise ExpertGateError(
            f"{place.name} would be written in the job's temporary folder, and lost. {SHARED}"
        )
