"""Turns the gates' scores into a route: which experts to wake, which to believe, and whether."""

import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from cachetools import LRUCache, cachedmethod
from torch import Tensor

from orchestrator.gating.gaussian import GaussianGates
from orchestrator.gating.linear import recognises
from orchestrator.gating.rivalry import NEIGHBOURS, Portrait, SharedMetric, doubt
from orchestrator.gating.routing import Gates, Score, gate_probabilities
from orchestrator.store.records import Snapshot
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_weights
from workloads.base import Weights

# What the gates' log errors and the experts' log confidences count for, beside the likeness.
ERROR_WEIGHT = 0.3
CONFIDENCE_WEIGHT = 0.04


class PaperArbiter:
    """As published: the least error wins, and no input is unknown."""

    def __init__(self, store: Store, snapshot: Snapshot, gates: Gates) -> None:
        self._settings = store.manifest.gates
        self._store, self._snapshot, self._gates = store, snapshot, gates
        # Not lru_cache, whose cycle would keep these alive long after the next version has come.
        self._turn = threading.Condition()
        self._loaded: LRUCache[Any, Weights] = LRUCache(256)

    def rivals(self, scores: Sequence[Score]) -> list[str]:
        """The tasks whose experts are woken for one input."""
        return [scores[0].task]

    def probabilities(
        self, features: Tensor, scores: Sequence[Score], confidences: Mapping[str, float]
    ) -> dict[str, float]:
        """Of each task, given each woken expert's confidence, in the order of `rivals`."""
        return gate_probabilities({s.task: s.error for s in scores}, self._settings.temperature)

    def known(self, features: Tensor, task: str) -> list[bool]:
        """For inputs that this task's gate reconstructs best."""
        return [True] * len(features)

    @cachedmethod(lambda self: self._loaded, condition=lambda self: self._turn)
    def _gate(self, task: str) -> Weights:
        return load_weights(self._store, self._snapshot.task(task).gate)


class GaussianArbiter(PaperArbiter):
    """The likeliest task wins, and an input that is far out in its tails is unknown."""

    def probabilities(
        self, features: Tensor, scores: Sequence[Score], confidences: Mapping[str, float]
    ) -> dict[str, float]:
        log_errors = {score.task: math.log(score.error) for score in scores}
        return gate_probabilities(log_errors, 1 / int((~features.isnan()).sum()))

    def known(self, features: Tensor, task: str) -> list[bool]:
        gate = self._gate(task)
        return (GaussianGates.one(gate).distances(features)[:, 0] <= gate["threshold"]).tolist()


class LinearArbiter(PaperArbiter):
    """Hears every gate that is nearly as good as the best, and may call an input unknown."""

    def __init__(self, store: Store, snapshot: Snapshot, gates: Gates) -> None:
        super().__init__(store, snapshot, gates)
        self._metrics: LRUCache[Any, SharedMetric] = LRUCache(32)
        self._portraits: LRUCache[Any, Portrait] = LRUCache(1024)

    def rivals(self, scores: Sequence[Score]) -> list[str]:
        limit = scores[0].error * (1 + self._settings.wake_margin)
        return [score.task for score in scores if score.error <= limit]

    def probabilities(
        self, features: Tensor, scores: Sequence[Score], confidences: Mapping[str, float]
    ) -> dict[str, float]:
        temperature = self._settings.temperature
        log_errors = {score.task: math.log(score.error) for score in scores}
        by_gates = gate_probabilities(log_errors, temperature)
        if len(confidences) == 1:
            return by_gates
        best = scores[0].task
        portraits = [self._portrait(best, task) for task in confidences]
        likenesses = self._metric(best).likeness(features[None], portraits)[0].tolist()
        against = {
            task: ERROR_WEIGHT * log_errors[task]
            - CONFIDENCE_WEIGHT * math.log(confidence)
            - likeness
            for (task, confidence), likeness in zip(confidences.items(), likenesses, strict=True)
        }
        stake = sum(by_gates[task] for task in against)
        shares = gate_probabilities(against, temperature * doubt(portraits))
        return by_gates | {task: stake * share for task, share in shares.items()}

    def known(self, features: Tensor, task: str) -> list[bool]:
        return recognises(self._gate(task), features, self._settings.joints).tolist()

    @cachedmethod(lambda self: self._metrics, condition=lambda self: self._turn)
    def _metric(self, task: str) -> SharedMetric:
        errors = self._gates.total_errors(self._snapshot.version, self._gate(task)["means"])
        nearest = sorted(errors, key=lambda name: (errors[name], name))[:NEIGHBOURS]
        gates = list(map(self._gate, nearest))
        return SharedMetric(gates, [errors[name] for name in nearest], self._settings.shrinkage)

    @cachedmethod(lambda self: self._portraits, condition=lambda self: self._turn)
    def _portrait(self, best: str, task: str) -> Portrait:
        return self._metric(best).portrait(self._gate(task))


ARBITERS = {"linear": LinearArbiter, "sigmoid": PaperArbiter, "gaussian": GaussianArbiter}
