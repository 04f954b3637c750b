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


def _logits(gate: Weights, x: Tensor) -> Tensor:
    """For one gate or, with a leading dimension on its tensors, for many."""
    # Centring only conditions the descent: the bias could absorb it.
    code = ((x - 0.5) @ gate["encoder"].mT + gate["encoder_bias"]).relu()
    return code @ gate["decoder"] + gate["decoder_bias"]
