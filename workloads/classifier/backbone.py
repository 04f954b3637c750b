"""What the classifier needs of a frozen, pretrained network, whatever kind of input it takes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from workloads.base import Encoding, SavedExpert
from workloads.batching import BATCH_SIZE
from workloads.classifier.adapters import Adapter, Segment, load_adapter
from workloads.classifier.packed import can_pack
from workloads.hardware import best_device, best_dtype
from workloads.parallel import cores_for, map_passes
from workloads.rows import Rows
from workloads.settings import GateSettings

GPU_FACTOR = 8
"""How many times larger a forward pass is on a GPU."""


class Trainable(NamedTuple):
    """A backbone's last blocks, through which an adapter can be trained."""

    features: Callable[[list[Tensor]], Tensor]
    """Maps the result of `Backbone.lower` to features. It heeds `adapters.applying`."""
    adapter: Adapter
    """An adapter of those blocks that changes nothing yet."""


class Backbone(ABC):
    """A sequence of frozen blocks. An expert of depth d adapts the last d.

    Its inputs are tensors of one shape, as `prepare` makes them and a task's cache keeps them.
    """

    noun: ClassVar[str]
    """The word for an input, in messages."""
    batch_size: ClassVar[int] = 2 * BATCH_SIZE
    """The number of inputs to give `features` at once."""
    expert_epochs: ClassVar[int] = 10
    """The epochs that a task's own adapter is trained for."""
    pretext_transforms: ClassVar[int] = 0
    """The number of ways in which `transform` can make a new class out of a real one."""

    def __init__(self, portable: bool = False) -> None:
        """A `portable` backbone runs in float32 on the CPU, as an exported model does."""
        self.device = torch.device("cpu") if portable else best_device()
        self.dtype = torch.float32 if portable else best_dtype(self.device)
        self.is_packed = not portable and can_pack(self.device, self.dtype)

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of blocks. The first only embeds the input."""

    @property
    @abstractmethod
    def statistics(self) -> GateSettings:
        """The rank, blocks and ridge that suit class statistics in these features."""

    @property
    @abstractmethod
    def top_width(self) -> int:
        """The number of leading features that come from the last block."""

    @abstractmethod
    def prepare(self, loaded: Any) -> Tensor:
        """Convert what a sample loads to one input, or raise ExpertGateError."""

    @abstractmethod
    def augment(self, loaded: Any) -> Tensor:
        """Return [changes, ...] inputs: a sample after each change that a gate should tolerate."""

    def transform(self, one: Tensor, number: int) -> Tensor:
        """Apply a pretext transform to one input. Number 0 leaves it as it is."""
        return one

    @abstractmethod
    def lower(
        self, inputs: Tensor, depth: int, generator: torch.Generator | None = None
    ) -> list[Tensor]:
        """Compute what the last `depth` blocks start from. A generator augments it for training."""

    @abstractmethod
    def resume(self, encoding: Encoding, rows: Sequence[int], depth: int) -> list[Tensor]:
        """Return what `lower` would for some rows that have been encoded already."""

    @abstractmethod
    def adapted_features(self, lower: list[Tensor], segments: Sequence[Segment]) -> Tensor:
        """Run the remaining blocks, and return [batch, width] features on the CPU.

        It is one pass, in which each segment of the batch goes through its own, `place`d adapter.
        """

    @abstractmethod
    def trainable(self, depth: int) -> Trainable:
        """Make an adapter of the last `depth` blocks, and the function that it changes."""

    def passes(self, inputs: Sequence[Tensor] | Tensor) -> Iterable[list[int]]:
        """Split some inputs into forward passes. Each is a list of their indices, in order."""
        cores = cores_for(len(inputs), self.device)
        size = BATCH_SIZE * (GPU_FACTOR if self.device.type == "cuda" else 1)
        count = cores * math.ceil(len(inputs) / (cores * size))
        return (each.tolist() for each in torch.arange(len(inputs)).tensor_split(count))

    def lengths(self, inputs: Rows, rows: Tensor) -> Tensor | None:
        """Return the length of some cached inputs, if a batch costs as much as its longest."""
        return None

    def adapter_of(self, expert: SavedExpert) -> Adapter:
        """Return the adapter that a child of this expert starts from. It may be empty."""
        return load_adapter(expert.weights)

    def place(self, adapter: Adapter) -> Adapter:
        """Convert an adapter to the backbone's device and precision."""
        return {name: factor.to(self.device, self.dtype) for name, factor in adapter.items()}

    def features(self, inputs: Tensor, adapter: Adapter | None = None) -> Tensor:
        """Return some inputs' [batch, width] features: frozen, or under a `place`d adapter."""

        def run(rows: list[int]) -> Tensor:
            segments = [Segment(adapter or {}, len(rows))]
            return self.adapted_features(self.lower(inputs[rows], len(self)), segments)

        return self._in_order(list(self.passes(inputs)), run)

    def resumed_features(
        self, encoding: Encoding, rows: Sequence[int], adapters: Sequence[Adapter], depth: int
    ) -> Tensor:
        """Return the features of some encoded rows, each under its own `place`d adapter."""

        def run(indices: list[int]) -> Tensor:
            lower = self.resume(encoding, [rows[index] for index in indices], depth)
            return self.adapted_features(lower, Segment.runs(adapters[i] for i in indices))

        return self._in_order(list(self.passes([encoding.state[row][0] for row in rows])), run)

    def _in_order(self, passes: list[list[int]], run: Callable[[list[int]], Tensor]) -> Tensor:
        order = torch.tensor([index for indices in passes for index in indices])
        return torch.cat(map_passes(run, passes, self.device))[order.argsort()]
