"""The interface of a kind of gate."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from orchestrator.gating.routes import Route, Score
from orchestrator.schemas import Shift
from workloads.base import GateData, Weights
from workloads.settings import GateSettings


class FittedGate(NamedTuple):
    """A new task's gate."""

    weights: Weights
    validation_error: float
    """The mean error on held-out data. Only that can be compared with another gate's error."""
    suspects: Mapping[int, int] = {}
    """The samples whose group looks wrong, worst first, each with the group that it looks like."""
    mislabelled: Sequence[int] = ()
    """Those of them that an expert should not be tuned on."""


class Novelty(NamedTuple):
    """How unlike a gate's own data some inputs are."""

    known: Tensor
    """[batch] booleans, true where an input is within the gate's threshold."""
    ranks: Tensor | None = None
    """[batch]: the share of the gate's held-out inputs that are more familiar, if it keeps them."""

    @classmethod
    def of(cls, scores: Tensor, threshold: Tensor, held_out: Tensor | None) -> Self:
        """Compare [batch] novelty scores with a threshold, and with held-out scores."""
        ranks = None if held_out is None else (held_out < scores[:, None]).sum(1) / len(held_out)
        return cls(scores <= threshold, ranks)


class OldGate(NamedTuple):
    """An earlier task's gate."""

    weights: Weights
    samples: int | None
    """The number of samples that its task had, if the store records it."""


class Shares(NamedTuple):
    """How far a new gate overlaps an old one."""

    forgetting: float
    """The share of the old task's inputs that the new gate is estimated to take."""
    confusion: float = 0
    """The mean probability that routing gives the old task, on the new one's inputs."""


class GateLookup(Protocol):
    """Gives a kind of gate access to the tasks that compete for an input."""

    def file(self, task: str) -> str:
        """Return the name of a task's gate file. Files never change, so it is a safe cache key."""

    def stored(self, file: str) -> Weights:
        """Read a gate's stored tensors, or raise DamageError."""

    def weights(self, file: str) -> Weights:
        """Like `stored`, with all that `GateKind.load` derives."""

    def neighbours(self, task: str, features: Tensor, count: int) -> dict[str, float]:
        """Find the `count` gates with the least total error on a task's typical features.

        Returns their files and errors, best first. It is cached by task and version, so the
        [rows, width] `features` must depend on the task's gate alone.
        """

    def overlap(self, one: str, other: str) -> float:
        """Return the share of the older task's inputs that the newer was estimated to take."""

    def are_relatives(self, one: str, other: str) -> bool:
        """Whether two tasks are in one family."""


class GateKind(ABC):
    """A kind of autoencoder. It holds no gate itself: a gate is a dictionary of tensors."""

    has_means = False
    """Whether its gates are made of class statistics, which a `MeanIndex` can search."""

    def __init__(self, settings: GateSettings) -> None:
        self.settings = settings

    @abstractmethod
    def fit(self, data: GateData) -> FittedGate:
        """Fit a new task's gate."""

    def load(self, gate: Weights) -> Weights:
        """Add what is derived from a gate's stored tensors, so that it is worked out only once."""
        return gate

    def pack(self, gate: Weights) -> "GateStack":
        """Prepare one gate for scoring, in tensors that concatenate along their first dimension."""
        return GateStack(self, {name: weight[None] for name, weight in gate.items()})

    @abstractmethod
    def errors(self, packed: Weights, features: Tensor) -> Tensor:
        """Score [batch, width] features on packed gates. Returns [batch, gates], on the CPU."""

    def score(self, gate: Weights, features: Tensor) -> Tensor:
        """Return one gate's [batch] reconstruction errors."""
        return self.pack(gate).errors(features)[:, 0]

    @abstractmethod
    def novelty(self, gate: Weights, features: Tensor) -> Novelty:
        """Say how unlike the gate's own data each row of [batch, width] features is."""

    def shift(self, gate: Weights, features: Tensor) -> Shift:
        """Say how a group of novel inputs, of [rows, width] features, differs from the task."""
        return "new_task"

    @abstractmethod
    def route(
        self, features: Tensor, scores: Sequence[Sequence[Score]], gates: GateLookup
    ) -> list[Route]:
        """Make the route of each row of [batch, width] features, from its top-k scores."""

    @abstractmethod
    def estimate_overlap(
        self, old: Mapping[str, OldGate], new: Weights, data: GateData
    ) -> dict[str, Shares]:
        """Compare a new gate, fitted to `data`, with each old one. Distant ones may be left out."""


@dataclass(eq=False)
class GateStack:
    """Packed gates of one kind, which are scored together."""

    kind: GateKind
    tensors: Weights

    def errors(self, features: Tensor) -> Tensor:
        """Score [batch, width] features. Returns [batch, gates], on the CPU."""
        return self.kind.errors(self.tensors, features)

    @classmethod
    def concatenate(cls, stacks: Sequence[Self], device: torch.device | None = None) -> Self:
        """Join stacks into one. On a CPU the parts become views of it, to save memory."""
        parts = [stack.tensors for stack in stacks]
        joined = {name: torch.cat([part[name] for part in parts]).to(device) for name in parts[0]}
        for name, whole in joined.items():
            if whole.dtype == torch.half:  # a storage format only; it is slow to compute in
                joined[name] = whole.float()
            elif whole.is_cpu:
                views = whole.split([len(part[name]) for part in parts])
                for part, view in zip(parts, views, strict=True):
                    part[name] = view
        return cls(stacks[0].kind, joined)
