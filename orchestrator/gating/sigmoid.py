"""The paper's gate: sigmoid of the features, a ReLU code, a sigmoid output, Euclidean error.

A gate's tensors are `encoder` and `decoder`, both [rank, width], and their biases.
"""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from orchestrator.gating.stack import GateStack
from workloads.base import GateData, Weights, validation_mask
from workloads.settings import GateSettings

STEPS = 1000
BATCH = 64
RATE = 3e-3
SMALL_SAMPLE_ERROR = 4.0
"""A gate that was fitted to n samples has a log error that is higher by about this over √n."""


class SigmoidGates(GateStack):
    @classmethod
    def one(cls, gate: Weights) -> Self:
        return cls({name: weight[None] for name, weight in gate.items()})

    @staticmethod
    def fit(data: GateData, settings: GateSettings) -> tuple[Weights, float]:
        """Minimises the cross-entropy between the squashed input and its reconstruction."""
        generator = torch.Generator().manual_seed(0)
        validation = validation_mask(data.folds)
        rows, width, rank = (~validation).nonzero()[:, 0], data.features.width, settings.rank
        gate = {
            "encoder": torch.randn(rank, width, generator=generator) / width**0.5,
            "encoder_bias": torch.zeros(1, rank),
            "decoder": torch.randn(rank, width, generator=generator) / width**0.5,
            "decoder_bias": torch.zeros(1, width),
        }
        optimizer = torch.optim.Adam([w.requires_grad_() for w in gate.values()], RATE, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
        for picks in torch.randint(len(rows), (STEPS, BATCH), generator=generator):
            x = data.features[rows[picks]].sigmoid()
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(_logits(gate, x), x).backward()
            optimizer.step()
            schedule.step()
        gate = {name: weight.detach() for name, weight in gate.items()}
        errors = [SigmoidGates.one(gate).errors(x) for _, x in data.features.chunks(validation)]
        return gate, float(torch.cat(errors).mean())

    def errors(self, features: Tensor) -> Tensor:
        x = features.to(self._tensors["encoder"]).sigmoid()
        return (_logits(self._tensors, x).sigmoid() - x).square().sum(2).sqrt().T.cpu()


def share_taken(old: Weights, old_samples: int, new: Weights, data: GateData) -> float:
    """About how many of an old task's inputs the new gate would win.

    The new gate's lead on its own validation data is taken for the old gate's lead on the old data,
    once the advantage of the one with more samples has changed sides.
    """
    gates = SigmoidGates.join([SigmoidGates.one(old), SigmoidGates.one(new)])
    errors = [gates.errors(x) for _, x in data.features.chunks(validation_mask(data.folds))]
    theirs, own = torch.cat(errors).log().T
    advantage = SMALL_SAMPLE_ERROR * (old_samples**-0.5 - len(data.folds) ** -0.5)
    return float((theirs - own <= 2 * advantage).float().mean())


def _logits(gate: Weights, x: Tensor) -> Tensor:
    """For one gate or, with a leading dimension on its tensors, for many."""
    # Centring only conditions the descent: the bias could absorb it.
    code = ((x - 0.5) @ gate["encoder"].mT + gate["encoder_bias"]).relu()
    return code @ gate["decoder"] + gate["decoder_bias"]
