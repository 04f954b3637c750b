"""Tasks that were never learned: gates drawn near real ones."""

import math

import torch
from torch import Tensor

from orchestrator.gating.kinds.linear.statistics import encoder_of
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_weights, serialise
from workloads.base import Weights

NEAREST, FARTHEST = 0.25, 4.0
"""The error that moving a gate adds for its source's inputs, over their usual error."""
TURN = 0.15
"""In radians."""
FULL_SIZE = 10_000
"""Tasks beyond this many are small, so that 100,000 fit on a disk."""
SMALL_CLASSES, SMALL_RANK = 3, 8


class Synthesiser:
    def __init__(self, store: Store) -> None:
        self._store = store
        real = list(store.snapshot().tasks.values())
        self._gates = [load_weights(store, task.gate) for task in real]
        self._heads = [task for task in real if task.details["depth"] == 0]
        means = torch.cat([gate["means"] for gate in self._gates])
        self._directions = means - means.mean(0)
        self._count = len(real)
        self._random = torch.Generator().manual_seed(0)

    def grow_to(self, size: int) -> None:
        """Each borrows the file of a real expert that is only a head."""
        for number in range(self._count, size):
            source = self._gates[number % len(self._gates)]
            drawn = self._near(source if number < FULL_SIZE else self._small(source))
            gate = self._store.put(serialise(drawn))
            like = self._heads[number % len(self._heads)]
            self._store.commit(
                like.model_copy(update={"name": f"synthetic {number}", "gate": gate})
            )
        self._count = max(size, self._count)

    def _small(self, gate: Weights) -> Weights:
        """Keep a few of the classes, and the main directions with their variances."""
        classes = torch.randperm(len(gate["means"]), generator=self._random)[:SMALL_CLASSES]
        share = float(gate["counts"][classes].sum() / gate["counts"].sum())
        return gate | {
            "counts": gate["counts"][classes],
            "means": gate["means"][classes],
            "factor": gate["factor"][-SMALL_RANK:] * math.sqrt(share),
            "squares": gate["squares"] * share,
        }

    def _near(self, gate: Weights) -> Weights:
        """The task and each class move in the ways that real classes differ; the axes turn."""
        encoder, means = encoder_of(gate, self._store.manifest.gates.shrinkage), gate["means"]
        mixes = torch.randn(1 + len(means), len(self._directions), generator=self._random)
        moves = (mixes[:1] + mixes[1:]) @ self._directions
        costs = moves.square().sum(1) - (moves @ encoder.T).square().sum(1)
        distance = NEAREST * (FARTHEST / NEAREST) ** torch.rand(1, generator=self._random)
        moves *= (distance * gate["usual_error"] / gate["scale"] / costs).sqrt()[:, None]
        return gate | {"means": means + moves, "factor": self._turned(gate["factor"])}

    def _turned(self, rows: Tensor) -> Tensor:
        first, second = torch.randperm(rows.shape[1], generator=self._random).chunk(2)
        turned = rows * math.cos(TURN)
        turned[:, first] += math.sin(TURN) * rows[:, second]
        turned[:, second] -= math.sin(TURN) * rows[:, first]
        return turned
