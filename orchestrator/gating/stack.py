"""What every kind of gate can do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from workloads.base import GateData, Weights
from workloads.settings import GateSettings


class GateStack(ABC):
    """Gates of one kind, in tensors that join along their first dimension."""

    def __init__(self, tensors: Weights) -> None:
        self._tensors = tensors

    @classmethod
    @abstractmethod
    def one(cls, gate: Weights) -> Self:
        """From a gate as the store keeps it."""

    @classmethod
    def rough(cls, gate: Weights) -> Self:
        """A stand-in that is cheaper to score, and good enough for a shortlist."""
        return cls.one(gate)

    @classmethod
    def join(cls, stacks: Sequence["GateStack"], device: torch.device | None = None) -> Self:
        parts = [stack._tensors for stack in stacks]
        joined = {name: torch.cat([part[name] for part in parts]).to(device) for name in parts[0]}
        for name, whole in joined.items():
            if whole.dtype == torch.half:  # which only saves memory while a gate waits
                joined[name] = whole.float()
            elif whole.is_cpu:  # the parts become views of it, so that nothing is held twice
                for part, view in zip(
                    parts, whole.split([len(p[name]) for p in parts]), strict=True
                ):
                    part[name] = view
        return cls(joined)

    @staticmethod
    @abstractmethod
    def fit(data: GateData, settings: GateSettings) -> tuple[Weights, float]:
        """A task's gate, and the mean error of its validation data on a gate that never saw it.

        A gate flatters its own training data, so only such an error can be set beside another's.
        """

    @abstractmethod
    def errors(self, features: Tensor) -> Tensor:
        """[batch, width] features to [batch, gates] reconstruction errors, on the CPU."""
