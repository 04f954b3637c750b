"""Plans the resources of a job's workers, and refuses what cannot fit. Ray would wait for ever."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.runtime.nodes import Node
from workloads.errors import ExpertGateError
from workloads.spelling import is_command_line, option

MAX_CPUS = 16
GPU_SHARE = 0.6
"""Over half, so that no two workers share a GPU. The rest is for gate actors and a replica."""


class Workers(NamedTuple):
    """The number of workers in a job, and what each reserves."""

    number: int
    cpus: int
    gpu: bool
    command_line: bool = False
    """Whether their messages spell options as flags, as the process that planned them does."""

    @property
    def resources(self) -> dict[str, float]:
        """One worker's reservation, as Ray takes it."""
        return {"CPU": self.cpus} | ({"GPU": GPU_SHARE} if self.gpu else {})

    def __str__(self) -> str:
        each = f"{_count(self.cpus, 'CPU')}{' and a GPU' if self.gpu else ''}"
        return f"{_count(self.number, 'worker')} with {each}{' each' if self.number > 1 else ''}"

    def configure_process(self) -> None:
        """Limit the calling worker to the CPUs and the GPU that it reserved."""
        import torch

        torch.set_num_threads(self.cpus)
        if not self.gpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""


def plan_workers(number: int, gpu: bool | None, nodes: Sequence[Node]) -> Workers:
    """Give each worker as many CPUs as lets them all fit. By default, use GPUs if any exist."""
    cpus, gpus = sum(node.cpus for node in nodes), sum(node.gpus for node in nodes)
    gpu = gpus > 0 if gpu is None else gpu

    def room(each: int) -> int:
        """How many workers fit if each takes this many CPUs."""
        return sum(min(n.cpus // each, n.gpus) if gpu else n.cpus // each for n in nodes)

    if number > room(1):
        no_gpu = f", give {option('gpu', False)}" if gpu else ""
        raise ExpertGateError(
            f"The cluster has, or can scale to, {_count(cpus, 'CPU')} and {_count(gpus, 'GPU')}. "
            f"That is room for {_count(room(1), 'GPU worker' if gpu else 'worker')}, not {number}. "
            f"Lower {option('workers')}{no_gpu}, or add nodes.",
            "insufficient_resources",
        )
    # A GPU worker leaves CPUs for its node's other GPUs.
    wanted = room(1) if gpu else number
    each = max(n for n in range(1, MAX_CPUS + 1) if room(n) >= wanted)
    return Workers(number, each, gpu, is_command_line())


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
