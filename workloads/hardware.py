"""Chooses the device and the floating-point precision."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch

from workloads.errors import first_line

log = logging.getLogger(__name__)

CPU = torch.device("cpu")

_gpu_allowed = ContextVar("gpu_allowed", default=True)


def best_device() -> torch.device:
    """Return the CUDA device if there is one that works, else the CPU."""
    return _detected_device() if _gpu_allowed.get() else CPU


@contextmanager
def allowing_gpu(allowed: bool) -> Iterator[None]:
    """Say whether the models that this thread loads in a block may use a GPU."""
    token = _gpu_allowed.set(allowed)
    try:
        yield
    finally:
        _gpu_allowed.reset(token)


def gpu_fault() -> str | None:
    """Return the reason why torch cannot use a GPU in this process, or None if it can."""
    if not torch.cuda.is_available():
        built = torch.backends.cuda.is_built()
        return "torch finds no CUDA driver or device" if built else "this torch has no CUDA"
    try:  # a card that is too old for this build is listed, and fails at its first kernel
        torch.ones(1, device="cuda").sum().item()
    except (AssertionError, RuntimeError) as error:
        return first_line(error)
    return None


def best_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if the device supports it natively, else float32: emulation is slower."""
    if os.environ.get("EXPERTGATE_PRECISION") == "float32":
        return torch.float32
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        features = torch.cpu.get_capabilities()
        native = bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    return torch.bfloat16 if native else torch.float32


def free_gpu_memory(device: torch.device) -> int | None:
    """Return the bytes that this process could still use on a GPU, or None for the CPU."""
    if device.type != "cuda":
        return None
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


@cache
def _detected_device() -> torch.device:
    if not torch.cuda.is_available():
        return CPU
    if fault := gpu_fault():
        log.warning("The GPU cannot be used (%s), so this runs on the CPU.", fault)
        return CPU
    return torch.device("cuda")
