"""Reranks tasks whose linear gates score an input about equally.

Each gate measures by its own covariance, and between look-alike tasks the noise in those estimates
decides the winner. The reranker compares them by one discriminant, on their pooled statistics.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from cachetools import LRUCache, cachedmethod
from torch import Tensor, nn

from orchestrator.gating.kinds.linear.format1 import is_format_1
from orchestrator.gating.kinds.linear.statistics import (
    apply_metric,
    distances_to_means,
    sample_variance,
)
from orchestrator.gating.routes import Score
from orchestrator.store.files import DamageError
from workloads.base import Weights
from workloads.class_statistics import ClassStatistics
from workloads.discriminant import Discriminant, linear_layer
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
    return Discriminant(pooled, settings.feature_blocks, settings.ridge)


def rerank_logits(
    discriminant: Discriminant, features: Tensor, prototypes: Sequence[Tensor], errors: Tensor
) -> Tensor:
    """Return [batch, tasks] logits, from each task's prototypes and [batch, tasks] gate errors."""
    cosines = discriminant.cosines(features, torch.cat(list(prototypes)))
    nearest = [own.amax(1) for own in cosines.split(list(map(len, prototypes)), 1)]
    return (torch.stack(nearest, 1) - ERROR_WEIGHT * errors.log()) / TEMPERATURE


def _class_reliabilities(winner: Weights, rival: Weights) -> list[float]:
    """Say, for each of a winner's classes, how distinct it is from a rival's nearest class."""
    gaps, nearest = distances_to_means(winner, rival["means"]).min(0)
    noise = sample_variance(winner) * (1 / winner["counts"] + 1 / rival["counts"][nearest])
    return (2 - 2 * noise / gaps).clamp(MIN_RELIABILITY, 1).tolist()


def _statistics(file: str, gates: GateLookup) -> Weights:
    """Return a gate's class statistics, without the cost of deriving the rest."""
    return gates.weights(file) if is_format_1(gate := gates.stored(file)) else gate


class Reranker:
    """Scores close tasks. Its caches are keyed by gate files, so they outlast commits."""

    def __init__(self, settings: GateSettings) -> None:
        self._settings, self._lock = settings, threading.Condition()
        self._discriminants: LRUCache[Any, Discriminant] = LRUCache(128)
        self._prototypes: LRUCache[Any, Tensor] = LRUCache(1024)
        self._reliabilities: LRUCache[Any, list[float]] = LRUCache(1 << 14)
        self._distances: LRUCache[Any, nn.Linear] = LRUCache(1024)

    def rerank(
        self, features: Tensor, close: Mapping[int, Sequence[Score]], gates: GateLookup
    ) -> dict[int, dict[str, float]]:
        """Return the logit of each close task, for some rows of [batch, width] features.

        The rows whose best gates have the same neighbours are whitened together.
        """

        @cache
        def pool_of(task: str) -> tuple[str, ...]:
            best = gates.weights(gates.file(task))
            return tuple(select_neighbours(best, gates.neighbours(task, best["means"], NEIGHBOURS)))

        rows_of, reranked = defaultdict(list), {}
        for row, scores in close.items():
            rows_of[pool_of(scores[0].task)].append(row)
        for pool, rows in rows_of.items():
            errors = [{task: error for error, task in close[row]} for row in rows]
            tasks = sorted(set().union(*errors))
            logits = rerank_logits(
                self._discriminant(pool, gates),
                features[rows],
                [self._prototypes_of(gates.file(task), pool, gates) for task in tasks],
                torch.tensor([[own.get(task, torch.inf) for task in tasks] for own in errors]),
            )
            columns = {task: column for column, task in enumerate(tasks)}
            for row, own, values in zip(rows, errors, logits.tolist(), strict=True):
                reranked[row] = {task: values[columns[task]] for task in own}
        return reranked

    def reliabilities(
        self,
        features: Tensor,
        scores: Sequence[Sequence[Score]],
        close: Sequence[Sequence[Score]],
        contenders: Sequence[Sequence[str]],
        gates: GateLookup,
    ) -> list[dict[str, dict[str, float]]]:
        """Say for each row how much of a [winner]'s lead over a [rival] is signal, from 0 to 1.

        Let s be the squared distance between the input's nearest class mean and the rival's
        nearest, over what sampling alone would give. If both tasks hold that class, s is about 1
        and the lead is only noise. The result is 2 (1 - 1/s), so from s = 2 all of it is signal.
        The winner will be a contender, or a relative that its family prefers.
        """
        rivals_of: dict[str, dict[int, list[str]]] = defaultdict(dict)
        for row, own in enumerate(close):
            others = [task for _, task in scores[row][len(own) :]]
            for _, winner in own:
                if not (
                    winner in contenders[row] or gates.are_relatives(contenders[row][0], winner)
                ):
                    continue
                rivals = [task for _, task in own if task != winner]
                if rivals := rivals + [task for task in others if gates.overlap(winner, task)]:
                    rivals_of[winner][row] = rivals

        found: list[dict[str, dict[str, float]]] = [{} for _ in close]
        for winner, by_row in rivals_of.items():
            file = gates.file(winner)
            by_class = {
                rival: self._reliabilities_of(file, gates.file(rival), gates)
                for rival in set().union(*by_row.values())
            }
            nearest = self._distances_of(file, gates)(features[list(by_row)]).argmin(1).tolist()
            for (row, rivals), own_class in zip(by_row.items(), nearest, strict=True):
                found[row][winner] = {rival: by_class[rival][own_class] for rival in rivals}
        return found

    @cachedmethod(
        lambda self: self._discriminants,
        key=lambda self, pool, gates: pool,
        condition=lambda self: self._lock,
    )
    def _discriminant(self, pool: tuple[str, ...], gates: GateLookup) -> Discriminant:
        intact = []
        for file in pool:
            with suppress(DamageError):  # a neighbour only refines the covariance
                intact.append(_statistics(file, gates))
        return pooled_discriminant(intact, self._settings)

    @cachedmethod(
        lambda self: self._prototypes,
        key=lambda self, file, pool, gates: (file, pool),
        condition=lambda self: self._lock,
    )
    def _prototypes_of(self, file: str, pool: tuple[str, ...], gates: GateLookup) -> Tensor:
        return self._discriminant(pool, gates).prototypes(
            ClassStatistics.load(_statistics(file, gates))
        )

    @cachedmethod(
        lambda self: self._reliabilities,
        key=lambda self, winner, rival, gates: (winner, rival),
        condition=lambda self: self._lock,
    )
    def _reliabilities_of(self, winner: str, rival: str, gates: GateLookup) -> list[float]:
        return _class_reliabilities(gates.weights(winner), _statistics(rival, gates))

    @cachedmethod(
        lambda self: self._distances,
        key=lambda self, file, gates: file,
        condition=lambda self: self._lock,
    )
    def _distances_of(self, file: str, gates: GateLookup) -> nn.Linear:
        """Return the map to an input's squared distance from each class mean, less a constant."""
        gate = gates.weights(file)
        projected = apply_metric(gate, gate["means"])
        return linear_layer(-2 * projected, (gate["means"] * projected).sum(1))
