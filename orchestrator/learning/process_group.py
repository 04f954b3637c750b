"""Joins the workers of a Ray Train job in one torch process group."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import ray
import torch.distributed as dist
from ray.train import get_context
from ray.train.collective import broadcast_from_rank_zero
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from orchestrator.runtime.addresses import family, is_loopback
from orchestrator.runtime.nodes import current_node
from workloads.hardware import best_device

INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
"""Each library picks its own interface, and NCCL avoids loopback."""


@contextmanager
def process_group() -> Iterator[int]:
    """Join the group for a block, and provide this worker's rank.

    Train's own rendezvous would listen on every interface, and would pick NCCL for GPUs that are
    only declared.
    """
    rank, size = get_context().get_world_rank(), get_context().get_world_size()
    if size == 1:
        yield rank
        return
    if is_loopback(host := ray.util.get_node_ip_address()):
        for variable in INTERFACE_VARIABLES:
            os.environ.setdefault(variable, min(socket.if_nameindex())[1])
    if rank == 0:
        listener = socket.create_server((host, 0), family=family(host))
        port = broadcast_from_rank_zero((host, listener.getsockname()[1]))[1]
        store = TCPStore(host, port, size, True, master_listen_fd=listener.detach())
    else:
        host, port = broadcast_from_rank_zero(("", 0))
        store = TCPStore(host, port, size)
    dist.init_process_group(_backend(store, rank, size), store=store, rank=rank, world_size=size)
    try:
        yield rank
    finally:
        dist.destroy_process_group()


def _backend(store: TCPStore, rank: int, size: int) -> str:
    """Use NCCL if each worker has a GPU to itself. It refuses two on one, which gloo does not."""
    own = f"{current_node()} {ray.get_gpu_ids()}" if best_device().type == "cuda" else ""
    store.set(f"gpu {rank}", own)
    gpus = {store.get(f"gpu {other}") for other in range(size)} - {b""}
    return "cpu:gloo,cuda:nccl" if len(gpus) == size else "gloo"
