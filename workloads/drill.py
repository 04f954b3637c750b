"""A ready-made TrainingSpec for small models: a fixed number of steps on random minibatches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

EPOCHS = 10
MAX_VALIDATION_BATCHES = 8
"""Validation is subsampled to at most this many batches."""


class Minibatch(NamedTuple):
    """The argument of the objective, which holds the data itself and returns named loss terms."""

    rows: Tensor
    """[batch] sample indices."""
    progress: float
    """The fraction of the training steps completed. It is 1 in validation."""


@dataclass(frozen=True)
class Drill:
    """Trains for `steps` steps, on minibatches that are sampled with replacement.

    The steps are divided into EPOCHS epochs, with validation after each and no early stopping.
    """

    title: str
    objective: nn.Module
    """Maps a Minibatch to named loss terms."""
    training: Tensor
    """[samples] indices to train on."""
    validation: Tensor
    """[samples] indices to validate on."""
    steps: int
    batch_size: int
    """The total over all workers."""
    lr: float

    epochs = patience = EPOCHS

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches that `batches` yields."""
        return self.steps // EPOCHS

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return all trainable parameters as one group, without weight decay."""
        trainable = [weight for weight in self.objective.parameters() if weight.requires_grad]
        return [{"params": trainable, "lr": self.lr, "weight_decay": 0}]

    def batches(self, epoch: int, rank: int, workers: int) -> Iterator[Minibatch]:
        """Yield this worker's shard of each minibatch. The epoch seeds the sampling."""
        self.objective.train()
        shape = (self.steps_per_epoch, workers, max(1, self.batch_size // workers))
        generator = torch.Generator().manual_seed(epoch)
        sampled = torch.randint(len(self.training), shape, generator=generator)
        for step, indices in enumerate(sampled):
            yield Minibatch(self.training[indices[rank]], (epoch + step / shape[0]) / EPOCHS)

    @torch.no_grad()
    def validate(self) -> float:
        """Return the negated loss, in eval mode, on evenly spaced held-out samples."""
        self.objective.eval()
        stride = -(-len(self.validation) // (MAX_VALIDATION_BATCHES * self.batch_size))
        terms = self.objective(Minibatch(self.validation[::stride], 1))
        return -float(sum(terms.values()))
