"""Joins the workers of a Ray Train job in one torch process group."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import ray
import torch
import torch.distributed as dist
from ray.train import get_context
from ray.train.collective import broadcast_from_rank_zero
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from orchestrator.runtime.addresses import family, is_loopback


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
        os.environ.setdefault("GLOO_SOCKET_IFNAME", min(socket.if_nameindex())[1])
    if rank == 0:
        listener = socket.create_server((host, 0), family=family(host))
        port = broadcast_from_rank_zero((host, listener.getsockname()[1]))[1]
        store = TCPStore(host, port, size, True, master_listen_fd=listener.detach())
    else:
        host, port = broadcast_from_rank_zero(("", 0))
        store = TCPStore(host, port, size)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    try:
        yield rank
    finally:
        dist.destroy_process_group()
