"""Finds workloads by name among the installed packages."""

from functools import cache
from importlib.metadata import entry_points

from workloads.base import Workload
from workloads.errors import ExpertGateError

DEFAULT_WORKLOAD = "classification"
GROUP = "expertgate.workloads"


def workload_names() -> list[str]:
    """List the installed workloads."""
    return sorted(entry_points(group=GROUP).names)


@cache  # looking reads every installed package's metadata
def find_workload(name: str) -> type[Workload]:
    """Import the workload class that is registered under this name."""
    for entry in entry_points(group=GROUP, name=name):
        workload: type[Workload] = entry.load()
        return workload
    raise ExpertGateError(
        f"No workload named {name!r} is installed. "
        f"Install its package, or choose from: {', '.join(workload_names())}.",
        "invalid_option",
    )
