"""Checks a command before it is sent to a cluster."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from orchestrator.data.naming import is_dataset_name, split_name
from orchestrator.data.paths import SHARED
from orchestrator.store.locations import is_remote
from workloads.errors import ExpertGateError

PATHS = ("store", "data", "inputs", "output", "pictures", "weights", "images", "inbox")
PASSED_ON = ("EXPERTGATE_STORE", "EXPERTGATE_NAMESPACE", "EXPERTGATE_WAIT_MINUTES")


def check_submission(commands: Any, arguments: Sequence[str]) -> dict[str, str]:
    """Parse the arguments as the job will, refuse relative paths, and return its environment."""
    name, command, rest = commands.command.resolve_command(commands, list(arguments))
    if name in ("submit", "demo"):
        raise ExpertGateError(f"`{name}` cannot be submitted. Run it on its own.", "invalid_option")
    for path in _paths(command.make_context(name, rest, commands).params):
        if not (is_remote(path) or is_dataset_name(path) or PurePosixPath(path).is_absolute()):
            raise ExpertGateError(
                f"The cluster cannot see the relative path {path!r}. {SHARED}", "invalid_option"
            )
    environment = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
    if is_remote(cache := os.environ.get("EXPERTGATE_CACHE", "")):
        environment["EXPERTGATE_CACHE"] = cache
    return environment


def _paths(parameters: dict[str, Any]) -> Iterator[str]:
    if (backbone := parameters.get("backbone")) and Path(backbone).is_dir():  # or it is a name
        yield backbone
    for name in PATHS:
        given = parameters.get(name) or ()
        for path in given if isinstance(given, list | tuple) else [given]:
            yield split_name(str(path))[1] if name == "data" else str(path)
