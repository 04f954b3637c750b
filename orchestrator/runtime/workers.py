"""Plans the resources of a job's workers, and refuses what cannot fit."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from orchestrator.progress import Progress
from orchestrator.runtime.gpus import WHOLE, rooms, rounded_down, use_reserved_gpu
from orchestrator.runtime.nodes import Node, is_autoscaled, nodes_in_use
from orchestrator.runtime.reservations import (
    ANY_GPU,
    Demand,
    await_room,
    counted,
    describe,
    how_to_grow,
    probe_gpus,
    reserved,
    scale_up,
)
from workloads.errors import ExpertGateError
from workloads.spelling import is_command_line, option

MAX_CPUS = 16
OWN_SHARE = 0.6
"""Over half, so that no two workers share a GPU."""
SHARES_BESIDE_REPLICAS = (0.04, 0.4)
"""The least and the most that a worker takes of a GPU that serves."""


class Workers(NamedTuple):
    """The number of workers in a job, and what each reserves."""

    number: int
    cpus: int
    gpu_share: float = 0
    padded_gpus: int = 0
    """Small shares would crowd onto an idle GPU, so the job also holds the rest of this many."""
    gpu_fault: str | None = None
    """Why the reserved GPUs cannot be used."""
    command_line: bool = False
    """Whether their messages spell options as flags, as the process that planned them does."""

    @property
    def demand(self) -> Demand:
        """What they reserve."""
        return Demand(self.number, self.cpus, self.gpu_share)

    @property
    def uses_gpu(self) -> bool:
        """Whether they compute on GPUs."""
        return self.gpu_share > 0 and not self.gpu_fault

    def __str__(self) -> str:
        each = counted(self.cpus, "CPU")
        if self.uses_gpu:
            each += " and a GPU" if self.gpu_share == OWN_SHARE else " and part of a GPU"
        return f"{counted(self.number, 'worker')} with {each}{' each' if self.number > 1 else ''}"

    @contextmanager
    def available(self, progress: Progress) -> Iterator[None]:
        """Wait until there is room for them, and then run a block that starts them."""
        with ExitStack() as stack:
            if self.padded_gpus:
                padding = Demand(self.padded_gpus, 0, rounded_down(WHOLE - self.gpu_share))
                stack.enter_context(reserved(padding, str(self), progress))
            await_room(self.demand, str(self), progress)
            yield

    def configure_process(self) -> None:
        """Limit the calling worker to the CPUs and the GPU that it reserved."""
        import torch

        use_reserved_gpu(self.uses_gpu)
        torch.set_num_threads(self.cpus)


def acquire_workers(number: int, gpu: bool | None, progress: Progress) -> Workers:
    """Have any autoscaler bring up nodes, plan the workers on them, and try their GPUs."""
    if gpu is not False:
        # If only the second demand is met, there are GPUs but too few, and the plan refuses.
        demands = [Demand(number, 1, OWN_SHARE), *[ANY_GPU] * (gpu is None)]
        scale_up(demands, counted(number, "GPU worker"), progress)
    if not (gpu := any(node.gpus for node in nodes_in_use()) if gpu is None else gpu):
        scale_up([Demand(number, 1, 0)], counted(number, "worker"), progress)
    workers = plan_workers(number, gpu, nodes_in_use(), is_autoscaled())
    if not gpu:
        return workers
    return workers._replace(gpu_fault=probe_gpus(workers.demand, str(workers), progress))


def plan_workers(
    number: int, gpu: bool | None, nodes: Sequence[Node], autoscaled: bool = False
) -> Workers:
    """Give each worker as many CPUs as lets them all fit. By default, use GPUs if any exist.

    GPU workers take those that have no replicas or, if they are too few, what replicas leave.
    """
    gpu = any(node.gpus for node in nodes) if gpu is None else gpu
    least, most = SHARES_BESIDE_REPLICAS

    def room(cpus: int, share: float) -> int:
        """How many workers fit, at one to a GPU."""
        if not gpu:
            return sum(node.cpus // cpus for node in nodes)
        return sum(min(n.cpus // cpus, sum(left >= share for left in rooms(n))) for n in nodes)

    if number > room(1, least):
        no_gpu = f", give {option('gpu', False)}" if gpu else ""
        raise ExpertGateError(
            f"{describe(nodes)} That is room for "
            f"{counted(room(1, least), 'GPU worker' if gpu else 'worker')}, not {number}. "
            f"Lower {option('workers')}{no_gpu}, or {how_to_grow(autoscaled)}.",
            "insufficient_resources",
        )
    share, padded = 0.0, 0
    if gpu:
        left = [each for node in nodes for each in rooms(node)]
        shares = [OWN_SHARE, *(min(each, most) for each in left)]
        share = max(each for each in shares if room(1, each) >= number)
        padded = left.count(WHOLE) if share < OWN_SHARE else 0
    # A GPU worker leaves CPUs for its node's other GPUs.
    wanted = room(1, least) if gpu else number
    cpus = max(each for each in range(1, MAX_CPUS + 1) if room(each, least) >= wanted)
    return Workers(number, cpus, share, padded, command_line=is_command_line())
