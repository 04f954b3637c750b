"""Reranks tasks whose linear gates score an input about equally.

Each gate measures by its own covariance, and between look-alike tasks the noise in those estimates
decides the winner. The reranker compares them by one discriminant, on their pooled statistics.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from cachetools import LRUCache, cachedmethod
from torch import Tensor

from orchestrator.gating.kinds.linear.statistics import (
    apply_metric,
    distances_to_means,
    sample_variance,
)
from orchestrator.gating.routes import Score
from orchestrator.store.files import DamageError
from workloads.base import Weights
from workloads.class_statistics import ClassStatistics
from workloads.discriminant import Discriminant
from workloads.settings import GateSettings

if TYPE_CHECKING:
    from orchestrator.gating.kinds.base import GateLookup

NEIGHBOURS = 10
"""The most tasks whose statistics are pooled."""
MAX_NEIGHBOUR_ERROR = 1.2
"""A neighbour's error on a task's class means, at most, over that task's usual error."""
ERROR_WEIGHT = 0.15
"""The weight of a gate's log error, beside the cosine with its nearest class mean."""
TEMPERATURE = 0.045
MIN_RELIABILITY = 0.02
"""Above 0, so that the winner stays ahead."""


def select_neighbours(gate: Weights, total_errors: dict[str, float]) -> list[str]:
    """Choose the gates to pool, from their total errors on this gate's class means, best first.

    The nearest other gate is always among them, since a lone class has no direction.
    """
    limit = MAX_NEIGHBOUR_ERROR * float(gate["usual_error"]) * len(gate["means"])
    ranked = list(total_errors)[:NEIGHBOURS]
    return sorted(ranked[:2] + [name for name in ranked[2:] if total_errors[name] < limit])


def pooled_discriminant(gates: Sequence[Weights], settings: GateSettings) -> Discriminant:
    """Return the discriminant of all of these gates' classes."""
    pooled = ClassStatistics.pool(list(map(ClassStatistics.load, gates)), 2 * settings.rank)
    return Discriminant(pooled, settings.feature_blocks)


def rerank_logits(
    discriminant: Discriminant, features: Tensor, prototypes: Sequence[Tensor], errors: Tensor
) -> Tensor:
    """Return [batch, tasks] logits, from each task's prototypes and [batch, tasks] gate errors."""
    cosines = discriminant.cosines(features, torch.cat(list(prototypes)))
    nearest = [own.amax(1) for own in cosines.split(list(map(len, prototypes)), 1)]
    return (torch.stack(nearest, 1) - ERROR_WEIGHT * errors.log()) / TEMPERATURE


class _Reliabilities:
    """For each of a winner's classes, how distinct it is from a rival's nearest class."""

    def __init__(self, winner: Weights, rival: Weights) -> None:
        gaps, nearest = distances_to_means(winner, rival["means"]).min(0)
        noise = sample_variance(winner) * (1 / winner["counts"] + 1 / rival["counts"][nearest])
        self._of_classes = (2 - 2 * noise / gaps).clamp(MIN_RELIABILITY, 1).tolist()
        self._projected = apply_metric(winner, winner["means"])
        self._squares = (winner["means"] * self._projected).sum(1)

    def at(self, features: Tensor) -> float:
        nearest = int(torch.argmin(self._squares - 2 * self._projected @ features))
        return float(self._of_classes[nearest])


class Reranker:
    """Scores close tasks. Its caches are keyed by gate files, so they outlast commits."""

    def __init__(self, settings: GateSettings) -> None:
        self._settings, self._lock = settings, threading.Condition()
        self._discriminants: LRUCache[Any, Discriminant] = LRUCache(32)
        self._prototypes: LRUCache[Any, Tensor] = LRUCache(1024)
        self._reliabilities: LRUCache[Any, _Reliabilities] = LRUCache(1024)

    def rerank(
        self, features: Tensor, close: Sequence[Score], gates: GateLookup
    ) -> dict[str, float]:
        """Return each close task's logit for one input's [width] features, best gate first."""
        errors, tasks = zip(*close, strict=True)
        best = gates.weights(gates.file(tasks[0]))
        pool = tuple(select_neighbours(best, gates.neighbours(tasks[0], best["means"], NEIGHBOURS)))
        prototypes = [self._prototypes_of(gates.file(task), pool, gates) for task in tasks]
        logits = rerank_logits(
            self._discriminant(pool, gates), features[None], prototypes, torch.tensor([errors])
        )
        return dict(zip(tasks, logits[0].tolist(), strict=True))

    def reliability(self, features: Tensor, winner: str, rival: str, gates: GateLookup) -> float:
        """Say how much of the winner's lead on this input is signal, from 0 to 1.

        Let s be the squared distance between the input's nearest class mean and the rival's
        nearest, over what sampling alone would give. If both tasks hold that class, s is about 1
        and the lead is only noise. The result is 2 (1 - 1/s), so from s = 2 all of it is signal.
        """
        return self._reliabilities_of(gates.file(winner), gates.file(rival), gates).at(features)

    @cachedmethod(
        lambda self: self._discriminants,
        key=lambda self, pool, gates: pool,
        condition=lambda self: self._lock,
    )
    def _discriminant(self, pool: tuple[str, ...], gates: GateLookup) -> Discriminant:
        intact = []
        for file in pool:
            with suppress(DamageError):  # a neighbour only refines the covariance
                intact.append(gates.weights(file))
        return pooled_discriminant(intact, self._settings)

    @cachedmethod(
        lambda self: self._prototypes,
        key=lambda self, file, pool, gates: (file, pool),
        condition=lambda self: self._lock,
    )
    def _prototypes_of(self, file: str, pool: tuple[str, ...], gates: GateLookup) -> Tensor:
        return self._discriminant(pool, gates).prototypes(ClassStatistics.load(gates.weights(file)))

    @cachedmethod(
        lambda self: self._reliabilities,
        key=lambda self, winner, rival, gates: (winner, rival),
        condition=lambda self: self._lock,
    )
    def _reliabilities_of(self, winner: str, rival: str, gates: GateLookup) -> _Reliabilities:
        return _Reliabilities(gates.weights(winner), gates.weights(rival))
