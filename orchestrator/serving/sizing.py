"""How many replicas a cluster gets, and how much of it each may use."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.runtime.nodes import Node
from orchestrator.serving.settings import ServeSettings
from workloads.errors import ExpertGateError

GPU_SHARE = 0.25


class Size(NamedTuple):
    most: int
    gpus: float
    per_node: int
    """Replicas that share a node's CPUs when there are the most."""


def size(settings: ServeSettings, nodes: Sequence[Node]) -> Size:
    """Ray would wait for ever on replicas that do not fit."""
    cards = sum(node.gpus for node in nodes)
    gpus = settings.gpus if settings.gpus is not None else GPU_SHARE if cards else 0
    if gpus and settings.replicas > (room := cards * int(1 / gpus)):
        raise ExpertGateError(
            f"The cluster's {cards} GPUs have room for {room} replicas at {gpus:g} of a GPU each, "
            f"not {settings.replicas}. Lower --replicas or --gpus."
        )
    hosts = sum(node.gpus > 0 for node in nodes) if gpus else len(nodes)
    most = settings.max_replicas or max(settings.replicas, cards if gpus else hosts)
    if most < settings.replicas:
        raise ExpertGateError(
            f"--max-replicas is {most}, below the {settings.replicas} of --replicas. Raise it."
        )
    return Size(most, gpus, math.ceil(most / hosts))
