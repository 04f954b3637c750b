"""Checks that every node of a cluster sees the same store."""

from ray.exceptions import RuntimeEnvSetupError

from orchestrator.runtime.faults import gist
from orchestrator.runtime.nodes import on_other_nodes
from orchestrator.runtime.reach import SHARED
from orchestrator.store.places import Place
from orchestrator.store.records import Version
from orchestrator.store.store import Store
from workloads.errors import ExpertGateError, first_line


def check_shared(store: Store) -> None:
    ours = store.snapshot(0).version
    for node, theirs in on_other_nodes(_first_version, store.root).items():
        if isinstance(theirs, RuntimeEnvSetupError):
            raise ExpertGateError(
                f"The node at {node.host} cannot run this job ({gist(theirs)}). "
                "Mend that node or take it out of the cluster."
            )
        if theirs != ours:
            cause = first_line(theirs) if isinstance(theirs, Exception) else "it finds another"
            raise ExpertGateError(
                f"The node at {node.host} cannot see the store at {store.root} "
                f"({cause.partition('. ')[0]}). {SHARED}"
            )


def _first_version(root: Place) -> Version:
    return Store(root).snapshot(0).version
