"""The cluster's nodes: those that it has, and those that it can scale to."""

from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

UNLIMITED = 1000
"""Stands for the size of a group of nodes that has no upper limit."""
ERRAND_SECONDS = 120


class Node(NamedTuple):
    cpus: int
    gpus: int = 0
    id: str = ""
    host: str = ""


def living() -> list[Node]:
    return [
        _node(node["Resources"], node["NodeID"], node["NodeManagerAddress"])
        for node in sorted(ray.nodes(), key=lambda node: node["NodeID"])
        if node["Alive"]
    ]


def attainable() -> list[Node]:
    """The cluster at its largest, if it has an autoscaler."""
    config = ray._private.state.state.get_cluster_config()
    planned = [
        _node(group.resources)
        for group in (config.node_group_configs if config else [])
        for _ in range(group.max_count if group.max_count >= 0 else UNLIMITED)
    ]
    return max(living(), planned, key=len)


def free_gpus() -> dict[str, float]:
    free = ray._private.state.available_resources_per_node()
    return {node: resources.get("GPU", 0) for node, resources in free.items()}


def here() -> str:
    node: str = ray.get_runtime_context().get_node_id()
    return node


def pinned(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)


def errand(node: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Start a small task on a node, however busy it is. Gives the reference to its result."""
    task: Any = ray.remote(function)
    return task.options(num_cpus=0, scheduling_strategy=pinned(node)).remote(*arguments)


def on_other_nodes(function: Callable[..., Any], *arguments: Any) -> dict[Node, Any]:
    """Each one's result or error. A node that is lost meanwhile is left out."""
    calls = {node: errand(node.id, function, *arguments) for node in living() if node.id != here()}
    results = {}
    for node, call in calls.items():
        try:
            results[node] = ray.get(call, timeout=ERRAND_SECONDS)
        except (ray.exceptions.RayTaskError, ray.exceptions.RuntimeEnvSetupError) as error:
            results[node] = getattr(error, "cause", error)
        except ray.exceptions.RayError:
            continue
    return results


def _node(resources: Any, *identity: str) -> Node:
    return Node(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)), *identity)
