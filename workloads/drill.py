"""A lesson for a small model: a set number of steps, each on rows drawn at random."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

EPOCHS = 10
MOST_VALIDATED = 8
"""Batches."""


class Step(NamedTuple):
    """What the objective is called with. It holds the data, and gives named loss terms."""

    rows: Tensor
    done: float
    """The share of the lesson that is behind it; 1 in validation."""


@dataclass(frozen=True)
class Drill:
    title: str
    objective: nn.Module
    training: Tensor
    """[some] row numbers."""
    validation: Tensor
    steps: int
    batch: int
    rate: float

    epochs = patience = EPOCHS

    @property
    def steps_per_epoch(self) -> int:
        return self.steps // EPOCHS

    def parameter_groups(self) -> list[dict[str, Any]]:
        learned = [weight for weight in self.objective.parameters() if weight.requires_grad]
        return [{"params": learned, "lr": self.rate, "weight_decay": 0}]

    def batches(self, epoch: int, rank: int, workers: int) -> Iterator[Step]:
        self.objective.train()
        shape = (self.steps_per_epoch, workers, max(1, self.batch // workers))
        generator = torch.Generator().manual_seed(epoch)
        for step, picks in enumerate(torch.randint(len(self.training), shape, generator=generator)):
            yield Step(self.training[picks[rank]], (epoch + step / shape[0]) / EPOCHS)

    @torch.no_grad()
    def validate(self) -> float:
        """Minus the loss, in eval mode, on rows that are spread over the held-out data."""
        self.objective.eval()
        stride = -(-len(self.validation) // (MOST_VALIDATED * self.batch))
        terms = self.objective(Step(self.validation[::stride], 1))
        return -float(sum(terms.values()))
