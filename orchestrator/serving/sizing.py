"""How many replicas a cluster gets, and how much of it each may use."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.runtime.nodes import Node
from orchestrator.serving.settings import ServeSettings
from workloads.errors import ExpertGateError
from workloads.spelling import option

GPU_SHARE = 0.25


class ReplicaPlan(NamedTuple):
    """The size of a deployment."""

    max_replicas: int
    gpus: float
    """Each replica's share of a GPU."""
    per_node: int
    """How many replicas share a node's CPUs when all are running."""


def plan_replicas(settings: ServeSettings, nodes: Sequence[Node]) -> ReplicaPlan:
    """Size a deployment for these nodes, and refuse what cannot fit. Ray would wait for ever."""
    cards = sum(node.gpus for node in nodes)
    gpus = settings.gpus if settings.gpus is not None else GPU_SHARE if cards else 0
    if gpus and settings.replicas > (room := cards * int(1 / gpus)):
        raise ExpertGateError(
            f"The cluster's {cards} GPUs have room for {room} replicas at {gpus:g} of a GPU each, "
            f"not {settings.replicas}. Lower {option('replicas')} or {option('gpus')}.",
            "insufficient_resources",
        )
    hosts = sum(node.gpus > 0 for node in nodes) if gpus else len(nodes)
    most = settings.max_replicas or max(settings.replicas, cards if gpus else hosts)
    if most < settings.replicas:
        raise ExpertGateError(
            f"{option('max_replicas')} is {most}, below the {settings.replicas} of "
            f"{option('replicas')}. Raise it.",
            "invalid_option",
        )
    return ReplicaPlan(most, gpus, math.ceil(most / hosts))
