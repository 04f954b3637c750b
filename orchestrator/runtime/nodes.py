"""The cluster's nodes: those that it has, and those that it can scale to."""

from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.runtime.internals import autoscaler_groups

UNLIMITED = 1000
"""Stands for the size of a group of nodes that has no upper limit."""
TIMEOUT_SECONDS = 120


class Node(NamedTuple):
    """A node's resources. One that the autoscaler has not started yet has no id or host."""

    cpus: int
    gpus: int = 0
    id: str = ""
    host: str = ""


def alive_nodes() -> list[Node]:
    """Return the nodes that are up, in a stable order."""
    return [
        _node(node["Resources"], node["NodeID"], node["NodeManagerAddress"])
        for node in sorted(ray.nodes(), key=lambda node: node["NodeID"])
        if node["Alive"]
    ]


def max_cluster() -> list[Node]:
    """Return the nodes that the cluster would have at its autoscaler's limits, or else has now."""
    planned = [
        _node(resources)
        for resources, most in autoscaler_groups()
        for _ in range(most if most >= 0 else UNLIMITED)
    ]
    return max(alive_nodes(), planned, key=len)


def current_node() -> str:
    """Return the id of the node that this process runs on."""
    node: str = ray.get_runtime_context().get_node_id()
    return node


def node_affinity(node: str) -> NodeAffinitySchedulingStrategy:
    """Make a scheduling strategy that allows only this node."""
    return NodeAffinitySchedulingStrategy(node, soft=False)


def run_on_node(node: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Start a small task on a node, reserving no CPU, and return its ObjectRef."""
    task: Any = ray.remote(function)
    return task.options(num_cpus=0, scheduling_strategy=node_affinity(node)).remote(*arguments)


def on_other_nodes(function: Callable[..., Any], *arguments: Any) -> dict[Node, Any]:
    """Run a function on every other node, and return each one's result or error.

    A node that is lost meanwhile is left out.
    """
    calls = {
        node: run_on_node(node.id, function, *arguments)
        for node in alive_nodes()
        if node.id != current_node()
    }
    results = {}
    for node, call in calls.items():
        try:
            results[node] = ray.get(call, timeout=TIMEOUT_SECONDS)
        except (ray.exceptions.RayTaskError, ray.exceptions.RuntimeEnvSetupError) as error:
            results[node] = getattr(error, "cause", error)
        except ray.exceptions.RayError:
            continue
    return results


def _node(resources: Any, *identity: str) -> Node:
    return Node(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)), *identity)
