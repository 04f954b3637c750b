"""Sizes a training batch to the data and the devices, and scales the learning rate to it."""

from collections.abc import Callable

import torch
from torch import Tensor

from workloads.hardware import free_gpu_memory

BASE_BATCH = 16
"""The batch that the learning rates are given for. It is also all that a CPU worker gains from."""
MAX_GPU_BATCH = 128
MIN_STEPS = 36
"""The fewest steps in an epoch. A small task learns more from many steps than from large ones."""
MAX_SCALED_BATCH = 128
"""Above this, the learning rate grows no further."""


def global_batch(examples: int, capacity: int) -> int:
    """Return the batch for a task, when all the workers together can take `capacity` samples."""
    return BASE_BATCH * max(1, min(examples // MIN_STEPS, capacity) // BASE_BATCH)


def rate_factor(batch: int) -> float:
    """Scale Adam's rate by the square root of the batch (Malladi et al., 2022)."""
    return float((min(batch, MAX_SCALED_BATCH) / BASE_BATCH) ** 0.5)


def device_batch(device: torch.device, forward: Callable[[int], object]) -> int:
    """Return how many samples one worker can take. `forward` runs a batch of a given size.

    On a GPU, their activations may fill half of the free memory.
    """
    if (memory := free_gpu_memory(device)) is None:
        return BASE_BATCH
    each = _saved_bytes(forward, 2) - _saved_bytes(forward, 1)  # which leaves out the weights
    return max(BASE_BATCH, min(MAX_GPU_BATCH, memory // 2 // each))


def _saved_bytes(forward: Callable[[int], object], size: int) -> int:
    """Return the size of all that a forward pass keeps for its backward pass."""
    saved: dict[int, Tensor] = {}

    def record(tensor: Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda _: torch.empty(0)):
        forward(size)
    return sum(tensor.untyped_storage().nbytes() for tensor in saved.values())
