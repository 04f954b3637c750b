"""Low-rank adapters (LoRA; Hu et al., 2021), for linear and convolutional layers.

The backbone's layers are shared and never change. Inside `applying`, each adds a low-rank update to
its output, and different rows of one batch can take the updates of different adapters.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import groupby
from typing import NamedTuple, Self, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workloads.base import Weights

RANK = 8
PREFIX = "adapter."
"""Of an adapter's tensors in a stored file."""

type Adapter = dict[str, Tensor]
"""For each adapted layer, `LAYER.down` [rank, inputs, *kernel] and `LAYER.up` [outputs, rank]."""


class Segment(NamedTuple):
    """Consecutive rows of a batch that take one adapter."""

    adapter: Adapter
    rows: int

    @classmethod
    def runs(cls, adapters: Iterable[Adapter]) -> list[Self]:
        """Make the segments of a batch from each row's adapter."""
        groups = (list(group) for _, group in groupby(adapters, id))
        return [cls(group[0], len(group)) for group in groups]


_segments: ContextVar[Sequence[Segment]] = ContextVar("segments", default=())


@contextmanager
def applying(segments: Sequence[Segment]) -> Iterator[None]:
    """Adapt the batches that this thread runs in a block. The segments must cover a whole batch."""
    token = _segments.set(segments)
    try:
        yield
    finally:
        _segments.reset(token)


def make_adaptable[M: nn.Module](blocks: M) -> M:
    """Make the blocks' layers heed `applying`, in place."""
    for name, layer in blocks.named_modules():
        if _is_adaptable(layer):
            layer.register_forward_hook(partial(_after_layer, name))
    return blocks


def is_adapted(name: str) -> bool:
    """Whether any adapter in use has an update for this layer."""
    return any(f"{name}.up" in adapter for adapter, _ in _segments.get())


def add_updates(
    name: str, x: Tensor, y: Tensor, conv: nn.Conv2d | None = None, gain: Tensor | None = None
) -> None:
    """Add each segment's update to a layer's output `y`, in place, given its input `x`.

    `gain` is an [outputs] scale that has been folded into the layer.
    """
    if not is_adapted(name):
        return
    segments, start = _segments.get(), 0
    if conv is None and y.ndim > 2:
        x, y = x.reshape(-1, x.shape[-1]), y.view(-1, y.shape[-1])
    per_row = len(x) // sum(rows for _, rows in segments)  # a row has many tokens or windows
    for adapter, rows in segments:
        own = slice(start, start := start + rows * per_row)
        if f"{name}.up" not in adapter:
            continue
        down, up = adapter[f"{name}.down"], adapter[f"{name}.up"]
        inputs, outputs = (x, y) if len(segments) == 1 else (x[own], y[own])
        if conv is None:
            outputs.addmm_(F.linear(inputs, down), up.T if gain is None else up.T * gain)
        else:
            code = F.conv2d(inputs, down, None, conv.stride, conv.padding, conv.dilation)
            outputs.add_(F.conv2d(code, up[..., None, None]))


def new_adapter(blocks: nn.Module, example: Tensor) -> Adapter:
    """Make an adapter that changes nothing yet, given a [1, ...] input of the blocks.

    It is seeded, so that any two start from the same random projections and can be averaged.
    """
    adapter, generator = {}, torch.Generator().manual_seed(0)
    for name in _layers_that_see_the_batch(blocks, example):
        outputs, *inputs = blocks.get_parameter(f"{name}.weight").shape
        bound = 1 / math.sqrt(math.prod(inputs))
        adapter[f"{name}.down"] = torch.empty(RANK, *inputs).uniform_(
            -bound, bound, generator=generator
        )
        adapter[f"{name}.up"] = torch.zeros(outputs, RANK)
    return adapter


def approximate(tuned: nn.Sequential, original: nn.Sequential) -> Adapter:
    """Return the adapter that comes nearest to a fine-tuned copy of some blocks, by SVD."""
    adapter = {}
    for name, layer in tuned.named_modules():
        if _is_adaptable(layer):
            change = layer.weight.detach().cpu() - original.get_parameter(f"{name}.weight")
            left, sizes, right = torch.linalg.svd(change.flatten(1), full_matrices=False)
            adapter[f"{name}.down"] = right[:RANK].unflatten(1, change.shape[1:])
            adapter[f"{name}.up"] = left[:, :RANK] * sizes[:RANK]
    return adapter


@torch.no_grad()
def merge(adapter: Adapter, blocks: nn.Module) -> None:
    """Add an adapter's updates to the weights of the layers that it adapts, in place."""
    for name in {name.rpartition(".")[0] for name in adapter}:
        weight = blocks.get_parameter(f"{name}.weight")
        weight.view(len(weight), -1).addmm_(
            adapter[f"{name}.up"], adapter[f"{name}.down"].flatten(1)
        )


def save_adapter(adapter: Adapter) -> Weights:
    """Return the tensors to store, in float16."""
    return {PREFIX + name: factor.detach().cpu().half() for name, factor in adapter.items()}


def load_adapter(weights: Weights) -> Adapter:
    """Pick the adapter out of a stored file's tensors. It is empty if there is none."""
    return {k.removeprefix(PREFIX): w.float() for k, w in weights.items() if k.startswith(PREFIX)}


def _is_adaptable(layer: nn.Module) -> TypeGuard[nn.Linear | nn.Conv2d]:
    """Subclasses are left alone, since they may pad or normalise in ways of their own."""
    if type(layer) is nn.Conv2d:
        return layer.groups == 1 and layer.padding_mode == "zeros"
    return type(layer) is nn.Linear


def _after_layer(name: str, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
    add_updates(name, inputs[0], output, layer if isinstance(layer, nn.Conv2d) else None)


@torch.no_grad()
def _layers_that_see_the_batch(blocks: nn.Module, example: Tensor) -> list[str]:
    """Leave out layers that are never called, and those that compute, say, a position bias."""
    lengths: dict[str, list[int]] = {}

    def record(name: str, layer: nn.Module, inputs: object, output: Tensor) -> None:
        lengths.setdefault(name, []).append(len(output))

    with ExitStack() as hooks:
        for name, layer in blocks.named_modules():
            if _is_adaptable(layer):
                hooks.enter_context(layer.register_forward_hook(partial(record, name)))
        blocks(example)
        blocks(torch.cat([example, example]))
    return [name for name, seen in lengths.items() if seen[-1] == 2 * seen[len(seen) // 2 - 1]]


def interpolate(start: Adapter, end: Adapter, share: float) -> Adapter:
    """Move an adapter's factors part of the way to another's. An empty one changes nothing."""
    start = start or {k: w * k.endswith(".down") for k, w in end.items()}
    return {name: start[name].lerp(factor, share).half().float() for name, factor in end.items()}
