"""The kinds of gate."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from orchestrator.gating.linear import LinearGates
from orchestrator.gating.sigmoid import SigmoidGates
from workloads.base import GateData, Weights
from workloads.settings import GateSettings


class GateStack(Protocol):
    """Gates of one kind, each given as its named tensors."""

    def __init__(self, gates: Sequence[Weights], device: torch.device | None = None) -> None: ...

    @staticmethod
    def fit(data: GateData, settings: GateSettings) -> tuple[Weights, float]:
        """A task's gate, and the mean error of its validation data on a gate that never saw it.

        A gate flatters its own training data, so only such an error can be set beside another's.
        """

    def errors(self, features: Tensor) -> Tensor:
        """[batch, width] features to [batch, gates] reconstruction errors, on the CPU."""


KINDS: dict[str, type[GateStack]] = {"linear": LinearGates, "sigmoid": SigmoidGates}
