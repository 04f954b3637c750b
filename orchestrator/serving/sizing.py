"""How many replicas a cluster gets, and how much of it each may use."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.progress import Progress
from orchestrator.runtime.gpus import UNITS, WHOLE, rounded_down
from orchestrator.runtime.nodes import DEPLOYMENT, Node, is_autoscaled, nodes_in_use
from orchestrator.runtime.reservations import (
    ANY_GPU,
    Demand,
    counted,
    describe,
    how_to_grow,
    probe_gpus,
    scale_up,
)
from orchestrator.serving.settings import ServeSettings
from orchestrator.store.store import Store
from workloads.errors import ExpertGateError
from workloads.registry import find_workload
from workloads.spelling import option

MAX_PER_GPU = 8
"""With more replicas than this by default, a GPU would have no room left for a worker."""


class ReplicaPlan(NamedTuple):
    """The size of a deployment."""

    max_replicas: int
    gpus: float
    """Each replica's share of a GPU."""
    per_node: int
    """How many replicas share a node's CPUs when all are running."""


def acquire_replicas(settings: ServeSettings, progress: Progress) -> ReplicaPlan:
    """Have any autoscaler bring up GPUs for the fewest replicas, and plan on what is up."""
    workload = find_workload(Store(settings.store).manifest.workload)
    if settings.gpus is None and not workload.uses_gpu:
        settings = settings.model_copy(update={"gpus": 0})
    what = f"{counted(settings.replicas, 'replica')} on GPUs"
    one = Demand(1, 0, _reservation(settings.gpus) if settings.gpus else _spreading_share(1))
    # When a config file is deployed again, the old replicas will make way for the new.
    nodes = nodes_in_use(ignoring=DEPLOYMENT)
    if settings.gpus != 0 and (room := one.room_on(nodes)) < settings.replicas:
        scale_up([one] * (settings.replicas - room + one.room_on(nodes_in_use())), what, progress)
    plan = plan_replicas(settings, nodes_in_use(ignoring=DEPLOYMENT), is_autoscaled())
    if plan.gpus and ANY_GPU.room_on(nodes_in_use()):
        probe_gpus(ANY_GPU, what, progress)
    return plan


def plan_replicas(
    settings: ServeSettings, nodes: Sequence[Node], can_grow: bool = False
) -> ReplicaPlan:
    """Size a deployment for these nodes, and refuse what cannot fit. Ray would wait for ever.

    On a cluster that can grow, replicas beyond the fewest will bring nodes of their own.
    """
    cards, fewest = sum(node.gpus for node in nodes), settings.replicas
    if (most := settings.max_replicas) and most < fewest:
        raise ExpertGateError(
            f"{option('max_replicas')} is {most}, below the {fewest} of {option('replicas')}. "
            "Raise it.",
            "invalid_option",
        )
    if settings.gpus == 0 or (settings.gpus is None and not cards):
        most = most or max(fewest, len(nodes))
        return ReplicaPlan(most, 0, math.ceil(most / len(nodes)))

    name, needed = ("max_replicas", most) if most and not can_grow else ("replicas", fewest)
    shares = [_spreading_share(each) for each in range(1, MAX_PER_GPU + 1)]
    for share in [_reservation(settings.gpus)] if settings.gpus else shares:
        each = Demand(1, 0, share)
        if (room := each.room_on(nodes)) >= needed:
            most = most or min(room, max(fewest, cards))
            hosts = [node for node in nodes if node.gpus]
            fullest = max(each.room_on([node]) for node in hosts)
            return ReplicaPlan(most, share, min(fullest, math.ceil(most / len(hosts))))
    size = f"{settings.gpus:g} of a GPU each" if settings.gpus else f"{MAX_PER_GPU} to a GPU"
    raise ExpertGateError(
        f"{describe(nodes)} That is room for {counted(room, 'replica')} at {size}, not {needed}. "
        f"Lower {option(name)} or {option('gpus')}, or {how_to_grow(can_grow)}.",
        "insufficient_resources",
    )


def _spreading_share(per_gpu: int) -> float:
    """Return the least share at which only so many fit on a GPU. The rest is left for a worker."""
    return rounded_down(1 / (per_gpu + 1) + 10 / UNITS)


def _reservation(asked: float) -> float:
    """Trim a user's share if need be, so that four quarters fit beside the gate actors."""
    return max(1 / UNITS, rounded_down(min(asked, WHOLE / int(1 / asked))))
