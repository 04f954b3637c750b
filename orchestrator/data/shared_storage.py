"""Checks that every node of a cluster sees the same store."""

from ray.exceptions import RuntimeEnvSetupError

from orchestrator.data.paths import SHARED
from orchestrator.runtime.errors import summarise_error
from orchestrator.runtime.nodes import on_other_nodes
from orchestrator.store.locations import PathOrUrl
from orchestrator.store.store import Store
from workloads.errors import ExpertGateError, first_line


def check_shared(store: Store) -> None:
    """Raise unless every other node can run our code and finds the same store at its path."""
    ours = store.log.origin
    for node, theirs in on_other_nodes(_origin, store.root).items():
        if isinstance(theirs, RuntimeEnvSetupError):
            raise ExpertGateError(
                f"The node at {node.host} cannot run this job ({summarise_error(theirs)}). "
                "Repair that node or take it out of the cluster.",
                "cluster_error",
            )
        if theirs != ours:
            cause = first_line(theirs) if isinstance(theirs, Exception) else "it finds another"
            raise ExpertGateError(
                f"The node at {node.host} cannot see the store at {store.root} "
                f"({cause.partition('. ')[0]}). {SHARED}",
                "cluster_error",
            )


def _origin(root: PathOrUrl) -> str:
    return Store(root).log.origin
