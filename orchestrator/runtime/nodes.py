"""The cluster's nodes: what each has, and how to run a function on one."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.runtime.internals import autoscaler_report, serve_replicas

TIMEOUT_SECONDS = 120
HEAD_RESOURCE = "node:__internal_head__"
ACCELERATOR_LABEL = "ray.io/accelerator-type"
APPLE_CHIP = re.compile(r"M\d(-\w+)?")
DEPLOYMENT = "ensemble"
"""The name of our Ray Serve deployment."""


class Node(NamedTuple):
    """A node's resources."""

    cpus: int
    gpus: int = 0
    served: tuple[float, ...] = ()
    """For each GPU that has Serve replicas: the share that they hold."""
    id: str = ""
    host: str = ""
    is_head: bool = False


def alive_nodes() -> list[Node]:
    """Return the nodes that are up, in a stable order, and without their `served` shares."""
    nodes = sorted(ray.nodes(), key=lambda node: node["NodeID"])
    return [_node(node) for node in nodes if node["Alive"]]


def nodes_in_use(ignoring: str | None = None) -> list[Node]:
    """Return the nodes that are up, with the shares of all replicas but one deployment's."""
    served: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for replica in serve_replicas():
        for index, share in replica.gpus.items() if replica.deployment != ignoring else ():
            served[replica.node][index] += share
    return [node._replace(served=tuple(served[node.id].values())) for node in alive_nodes()]


def lasting_nodes() -> list[Node]:
    """Return the nodes that stay up anyway: under an autoscaler, our replicas' or else the head."""
    nodes = alive_nodes()
    if not is_autoscaled():
        return nodes
    serving = {replica.node for replica in serve_replicas() if replica.deployment == DEPLOYMENT}
    return [node for node in nodes if node.id in serving] or [n for n in nodes if n.is_head]


def is_autoscaled() -> bool:
    """Whether an autoscaler may add nodes, and take away those that are idle."""
    return autoscaler_report() is not None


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


def _node(node: dict[str, Any]) -> Node:
    resources = node["Resources"]
    # Ray declares a GPU on Apple Silicon. We use only CUDA.
    is_apple = APPLE_CHIP.fullmatch(node["Labels"].get(ACCELERATOR_LABEL, ""))
    return Node(
        cpus=int(resources.get("CPU", 0)),
        gpus=0 if is_apple else int(resources.get("GPU", 0)),
        id=node["NodeID"],
        host=node["NodeManagerAddress"],
        is_head=HEAD_RESOURCE in resources,
    )
