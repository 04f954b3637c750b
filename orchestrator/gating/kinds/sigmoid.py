"""The gate of Aljundi, Chakravarty and Tuytelaars, "Expert Gate" (CVPR 2017).

It takes the sigmoid of the features, encodes them with one ReLU layer, decodes them with a sigmoid,
and scores by Euclidean distance. docs/store.md lists a gate's tensors.
"""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from orchestrator.gating.kinds.base import (
    FittedGate,
    GateKind,
    GateLookup,
    Novelty,
    OldGate,
    Shares,
)
from orchestrator.gating.routes import Route, Score, softmax
from workloads.base import GateData, Weights, validation_mask

STEPS = 1000
BATCH = 64
LEARNING_RATE = 3e-3
CALIBRATED_TEMPERATURE = 1 / 15
"""A softmax over the log errors is calibrated at this temperature."""
SMALL_SAMPLE_ERROR = 4.0
"""A gate that was fitted to n samples has a log error that is higher by about this over √n.

The form is that of a standard error, and the constant is empirical.
"""


class SigmoidGate(GateKind):
    """As published: the least error wins, and no input is unknown."""

    def fit(self, data: GateData) -> FittedGate:
        """Minimise the cross-entropy between the squashed input and its reconstruction."""
        generator = torch.Generator().manual_seed(0)
        rows = (~validation_mask(data.folds)).nonzero()[:, 0]
        width, rank = data.features.width, self.settings.rank
        gate = {
            "encoder": torch.randn(rank, width, generator=generator) / width**0.5,
            "encoder_bias": torch.zeros(1, rank),
            "decoder": torch.randn(rank, width, generator=generator) / width**0.5,
            "decoder_bias": torch.zeros(1, width),
        }
        parameters = [weight.requires_grad_() for weight in gate.values()]
        optimizer = torch.optim.Adam(parameters, LEARNING_RATE, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
        for batch in torch.randint(len(rows), (STEPS, BATCH), generator=generator):
            x = data.features[rows[batch]].sigmoid()
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(_logits(gate, x), x).backward()
            optimizer.step()
            schedule.step()
        gate = {name: weight.detach() for name, weight in gate.items()}
        return FittedGate(gate, float(self._validation_errors(gate, data).mean()))

    def errors(self, packed: Weights, features: Tensor) -> Tensor:
        """Measure the Euclidean distance from the squashed input to its reconstruction."""
        x = features.to(packed["encoder"]).sigmoid()
        return (_logits(packed, x).sigmoid() - x).square().sum(2).sqrt().T.cpu()

    def novelty(self, gate: Weights, features: Tensor) -> Novelty:
        """Accept every input: the paper has no novelty detection."""
        return Novelty(torch.ones(len(features), dtype=torch.bool))

    def route(
        self, features: Tensor, scores: Sequence[Sequence[Score]], gates: GateLookup
    ) -> list[Route]:
        """Route each input by its errors alone."""
        return [self._route(own, gates) for own in scores]

    def _route(self, scores: Sequence[Score], gates: GateLookup) -> Route:
        """Give the paper's probabilities, p_i = exp(-er_i / t) / Σ_j exp(-er_j / t).

        Those are nearly flat even where the route is certain, so the task's confidence comes from
        the log errors. Each log-odds is multiplied by 1 - 2 * overlap, so that two tasks which
        split their inputs evenly come out equally likely.
        """
        probabilities = softmax(
            {task: -error / self.settings.temperature for error, task in scores}
        )
        (least, winner), *rivals = scores
        odds = sum(
            (least / error)
            ** (max(0, 1 - 2 * gates.overlap(winner, task)) / CALIBRATED_TEMPERATURE)
            for error, task in rivals
        )
        return Route(probabilities, (winner,), task_confidence=1 / (1 + odds))

    def estimate_overlap(
        self, old: Mapping[str, OldGate], new: Weights, data: GateData
    ) -> dict[str, Shares]:
        """Assume that both gates win their own data by the same margin, corrected for task size."""
        own, size, shares = self._validation_errors(new, data).log(), len(data.folds), {}
        for task, (gate, samples) in old.items():
            lead = self._validation_errors(gate, data).log() - own
            size_advantage = SMALL_SAMPLE_ERROR * ((samples or size) ** -0.5 - size**-0.5)
            shares[task] = Shares(float((lead <= 2 * size_advantage).float().mean()))
        return shares

    def _validation_errors(self, gate: Weights, data: GateData) -> Tensor:
        chunks = data.features.chunks(validation_mask(data.folds))
        return torch.cat([self.score(gate, features) for _, features in chunks])


def _logits(gate: Weights, x: Tensor) -> Tensor:
    """Run one gate or, if its tensors have a leading dimension, many."""
    # Centring only helps the optimiser: the bias could absorb it.
    code = ((x - 0.5) @ gate["encoder"].mT + gate["encoder_bias"]).relu()
    return code @ gate["decoder"] + gate["decoder_bias"]
