"""Turns the gates' scores into a route: which experts to wake, which to believe, and whether."""

import math
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from cachetools import LRUCache, cachedmethod
from torch import Tensor

from orchestrator.gating.gate import KINDS
from orchestrator.gating.gaussian import GaussianGates
from orchestrator.gating.holding import Holding
from orchestrator.gating.linear import recognises
from orchestrator.gating.overlap import Reliability
from orchestrator.gating.rivalry import ERROR_WEIGHT, NEIGHBOURS, Portrait, SharedMetric
from orchestrator.gating.routing import MAX_CANDIDATES, Candidates, Gates, Score, gate_probabilities
from orchestrator.store.files import DamageError
from orchestrator.store.records import Snapshot
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_weights
from workloads.base import Weights

CONFIDENCE_WEIGHT = 0.04
"""What an expert's log confidence counts for, beside the likeness."""
LEAST_CONFIDENCE = 5e-5
"""Confidences are rounded, so one of 0 stands for anything below this."""
RERANK_SHARPNESS = 2.0
"""Close rivals share their probability at the gates' temperature divided by this."""
PAPER_CALIBRATION = 1 / 15
"""The temperature at which a softmax over sigmoid gates' log errors is calibrated."""


class Arbiter:
    """What every kind of gate has in common. By default, the least error wins."""

    def __init__(self, store: Store, snapshot: Snapshot, gates: Gates) -> None:
        self._settings = store.manifest.gates
        self._store, self._snapshot, self._gates = store, snapshot, gates
        # Not lru_cache, whose cycle would keep these alive long after the next version has come.
        self._turn = threading.Condition()
        self._loaded: LRUCache[Any, Weights] = LRUCache(MAX_CANDIDATES)
        self._subsets: LRUCache[Any, Holding] = LRUCache(
            MAX_CANDIDATES, getsizeof=lambda held: len(held.tasks)
        )

    def scores(self, features: Tensor, among: Candidates) -> list[list[Score]]:
        """For each input, the best few gates in order. Named tasks need no other task's gate."""
        if among:
            return self._subset(among).best(features)
        return self._gates.best(self._snapshot.version, features)

    def rivals(self, scores: Sequence[Score]) -> list[str]:
        """The tasks whose experts are woken for one input."""
        return [scores[0].task]

    def probabilities(
        self,
        features: Tensor,
        scores: Sequence[Score],
        confidences: Mapping[str, float],
        among: Candidates,
    ) -> dict[str, float]:
        """Of each task, given each woken expert's confidence, in the order of `rivals`."""
        return gate_probabilities({s.task: s.error for s in scores}, self._settings.temperature)

    def chance(self, scores: Sequence[Score], probability: float) -> float:
        """The calibrated chance that the winner, which has this probability, is the right task."""
        return probability

    def known(self, features: Tensor, task: str) -> list[bool]:
        """For inputs that this task's gate reconstructs best."""
        return [True] * len(features)

    def _overlap(self, one: str, other: str) -> float:
        """The share of the older one's inputs that the newer was estimated to take."""
        tasks = self._snapshot.tasks
        return max(tasks[one].takes_from.get(other, 0), tasks[other].takes_from.get(one, 0))

    @cachedmethod(lambda self: self._loaded, condition=lambda self: self._turn)
    def _gate(self, task: str) -> Weights:
        return load_weights(self._store, self._snapshot.task(task).gate)

    @cachedmethod(lambda self: self._subsets, condition=lambda self: self._turn)
    def _subset(self, tasks: Candidates) -> Holding:
        kind = KINDS[self._settings.kind]
        stack = kind.join([kind.one(self._gate(task)) for task in tasks])
        return Holding(tasks, gates=(), pages=[stack], rough=False)


class PaperArbiter(Arbiter):
    """As published: the least error wins, and no input is unknown."""

    def chance(self, scores: Sequence[Score], probability: float) -> float:
        """The published softmax is nearly flat, even where the route is certain.

        A lead counts for less, the more the two tasks overlap. For twins it counts for nothing.
        """
        (least, winner), *rivals = scores
        odds = (
            (least / error) ** (max(0, 1 - 2 * self._overlap(winner, task)) / PAPER_CALIBRATION)
            for error, task in rivals
        )
        return float(1 / (1 + sum(odds)))


class GaussianArbiter(Arbiter):
    """The likeliest task wins, and an input that is far out in its tails is unknown."""

    def probabilities(
        self,
        features: Tensor,
        scores: Sequence[Score],
        confidences: Mapping[str, float],
        among: Candidates,
    ) -> dict[str, float]:
        return gate_probabilities(_log_errors(scores), 1 / int((~features.isnan()).sum()))

    def known(self, features: Tensor, task: str) -> list[bool]:
        gate = self._gate(task)
        return (GaussianGates.one(gate).distances(features)[:, 0] <= gate["threshold"]).tolist()


class LinearArbiter(Arbiter):
    """Hears every gate that is nearly as good as the best, and may call an input unknown."""

    def __init__(self, store: Store, snapshot: Snapshot, gates: Gates) -> None:
        super().__init__(store, snapshot, gates)
        self._metrics: LRUCache[Any, SharedMetric] = LRUCache(32)
        self._portraits: LRUCache[Any, Portrait] = LRUCache(1024)
        self._reliabilities: LRUCache[Any, Reliability] = LRUCache(1024)

    def rivals(self, scores: Sequence[Score]) -> list[str]:
        limit = scores[0].error * (1 + self._settings.wake_margin)
        return [score.task for score in scores if score.error <= limit]

    def probabilities(
        self,
        features: Tensor,
        scores: Sequence[Score],
        confidences: Mapping[str, float],
        among: Candidates,
    ) -> dict[str, float]:
        chances = gate_probabilities(_log_errors(scores), self._settings.temperature)
        if len(confidences) > 1:
            stake = sum(chances[task] for task in confidences)
            shares = self._rerank(features, scores, confidences, among)
            chances |= {task: stake * share for task, share in shares.items()}

        # A lead over a task that has the same class is mostly sampling noise.
        winner = max(sorted(confidences), key=chances.__getitem__)
        odds = {task: chance / chances[winner] for task, chance in chances.items()}
        for task in odds:
            if task != winner and (task in confidences or self._overlap(winner, task)):
                odds[task] **= self._reliability(winner, task)(features)
        return {task: value / sum(odds.values()) for task, value in odds.items()}

    def known(self, features: Tensor, task: str) -> list[bool]:
        return recognises(self._gate(task), features, self._settings.joints).tolist()

    def _rerank(
        self,
        features: Tensor,
        scores: Sequence[Score],
        confidences: Mapping[str, float],
        among: Candidates,
    ) -> dict[str, float]:
        """How the woken tasks share their probability."""
        best, log_errors = scores[0].task, _log_errors(scores)
        portraits = [self._portrait(best, among, task) for task in confidences]
        likenesses = self._metric(best, among).likeness(features[None], portraits)[0].tolist()
        against = {
            task: ERROR_WEIGHT * log_errors[task]
            - CONFIDENCE_WEIGHT * math.log(max(LEAST_CONFIDENCE, confidence))
            - likeness
            for (task, confidence), likeness in zip(confidences.items(), likenesses, strict=True)
        }
        return gate_probabilities(against, self._settings.temperature / RERANK_SHARPNESS)

    @cachedmethod(lambda self: self._metrics, condition=lambda self: self._turn)
    def _metric(self, task: str, among: Candidates) -> SharedMetric:
        means = self._gate(task)["means"]
        errors = (
            self._subset(among).total_errors(means)
            if among
            else self._gates.total_errors(self._snapshot.version, means)
        )
        gates = {}
        for name in sorted(errors, key=lambda name: (errors[name], name))[:NEIGHBOURS]:
            with suppress(DamageError):  # a neighbour only refines the covariance
                gates[name] = self._gate(name)
        nearness = [errors[name] for name in gates]
        return SharedMetric(list(gates.values()), nearness, self._settings.shrinkage)

    @cachedmethod(lambda self: self._portraits, condition=lambda self: self._turn)
    def _portrait(self, best: str, among: Candidates, task: str) -> Portrait:
        return self._metric(best, among).portrait(self._gate(task))

    @cachedmethod(lambda self: self._reliabilities, condition=lambda self: self._turn)
    def _reliability(self, winner: str, rival: str) -> Reliability:
        return Reliability(self._gate(winner), self._gate(rival))


def _log_errors(scores: Sequence[Score]) -> dict[str, float]:
    return {score.task: math.log(score.error) for score in scores}


ARBITERS = {"linear": LinearArbiter, "sigmoid": PaperArbiter, "gaussian": GaussianArbiter}
