"""Finds workloads by name among the installed packages."""

from importlib.metadata import entry_points

from workloads.base import Workload
from workloads.errors import ExpertGateError

DEFAULT_WORKLOAD = "classification"


def find_workload(name: str) -> type[Workload]:
    installed = entry_points(group="expertgate.workloads")
    if name not in installed.names:
        raise ExpertGateError(
            f"No workload named {name!r} is installed. "
            f"Install its package, or choose from: {', '.join(sorted(installed.names))}."
        )
    workload: type[Workload] = installed[name].load()
    return workload
