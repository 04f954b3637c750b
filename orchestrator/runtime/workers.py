"""What the workers of one job reserve. Ray would wait for ever on more than there can be."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.runtime.nodes import Node
from workloads.errors import ExpertGateError

MAX_CPUS = 16
GPU_SHARE = 0.6
"""Over half, so that no two workers share a GPU. The rest is for gate actors and a replica."""


class Workers(NamedTuple):
    number: int
    cpus: int
    gpu: bool

    @property
    def resources(self) -> dict[str, float]:
        """Of each."""
        return {"CPU": self.cpus} | ({"GPU": GPU_SHARE} if self.gpu else {})

    def __str__(self) -> str:
        each = f"{_count(self.cpus, 'CPU')}{' and a GPU' if self.gpu else ''}"
        return f"{_count(self.number, 'worker')} with {each}{' each' if self.number > 1 else ''}"

    def settle_in(self) -> None:
        """Keep the calling worker to what it reserved."""
        import torch

        torch.set_num_threads(self.cpus)
        if not self.gpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""


def plan_workers(number: int, gpu: bool | None, nodes: Sequence[Node]) -> Workers:
    """The most CPUs that each can have. With `gpu` unsaid, GPUs are used if there are any."""
    cpus, gpus = sum(node.cpus for node in nodes), sum(node.gpus for node in nodes)
    gpu = gpus > 0 if gpu is None else gpu

    def room(each: int) -> int:
        return sum(min(n.cpus // each, n.gpus) if gpu else n.cpus // each for n in nodes)

    if number > room(1):
        raise ExpertGateError(
            f"The cluster has, or can scale to, {_count(cpus, 'CPU')} and {_count(gpus, 'GPU')}. "
            f"That is room for {_count(room(1), 'GPU worker' if gpu else 'worker')}, not {number}. "
            f"Lower --workers{', give --no-gpu' if gpu else ''}, or add nodes."
        )
    # A GPU worker leaves CPUs for its node's other GPUs.
    wanted = room(1) if gpu else number
    return Workers(number, max(n for n in range(1, MAX_CPUS + 1) if room(n) >= wanted), gpu)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
