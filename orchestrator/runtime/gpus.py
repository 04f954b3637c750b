"""How processes share a GPU, and how each is held to what it has reserved.

A share is a token for placement: it limits neither memory nor time. Ray puts each on the fullest
GPU that has room, so the only way to spread processes is to size their shares so that no more fit.
"""

import logging
import math
import os

import ray

from orchestrator.runtime.nodes import Node

log = logging.getLogger(__name__)

POOL_SHARE = 0.01
"""What one store's gate actors take on a node, between them."""
GATES_ROOM = 5 * POOL_SHARE
"""What replicas and workers leave on every GPU for gate actors."""
WHOLE = 1 - GATES_ROOM
UNITS = 10_000
"""Ray counts a resource in this many parts."""


def rooms(node: Node) -> list[float]:
    """Return the share of each GPU that is not held for good, largest first."""
    held = [*[0.0] * (node.gpus - len(node.served)), *sorted(node.served)]
    return [max(0, rounded_down(WHOLE - share)) for share in held]


def how_many_fit(share: float, room: float) -> int:
    """Divide as Ray does, with no rounding error."""
    return round(room * UNITS) // round(share * UNITS)


def rounded_down(share: float) -> float:
    """Return the nearest share at or below this one that Ray can count."""
    return math.floor(round(share * UNITS, 3)) / UNITS


def use_reserved_gpu(wanted: bool = True) -> None:
    """Hide all GPUs from the calling worker, unless it has reserved one. Ray no longer does so."""
    from workloads.hardware import gpu_fault  # imports torch

    if not (wanted and ray.get_gpu_ids()):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif fault := gpu_fault():
        log.warning("This process has a GPU that it cannot use (%s). It runs on the CPU.", fault)
