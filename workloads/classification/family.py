"""A family's shared model: one adapter, and every member's class statistics in its features.

Each new member tunes the adapter, which then moves part of the way to the result. The old members'
images are gone, so their class means are moved by a regression that is fitted to the new member's
features before and after. docs/method.md has the reasons.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from workloads.base import Encoding, MemberAnswer, SavedFamily, Weights
from workloads.batching import BATCH_SIZE
from workloads.class_statistics import ClassStatistics
from workloads.classification.adapters import Adapter, Segment, load_adapter, save_adapter
from workloads.classification.backbone import Backbone
from workloads.classification.cache import TaskCache, features_under
from workloads.classification.depths import default_depth
from workloads.classification.expert import STATISTICS, best_label, lower_activations
from workloads.classification.head import STATISTICS_RANK, statistics_of
from workloads.discriminant import Discriminant

POOLED_RANK = 2 * STATISTICS_RANK
DRIFT_SAMPLES = 1024
"""The most images that the features' drift is fitted to."""
DRIFT_RIDGE = 0.002
"""Of that regression, for each feature."""
TEMPERATURE = 0.035
"""Turns cosines into probabilities."""
MAX_ANSWERS = 5


class AdapterFamilies:
    """The `Families` of image classification."""

    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone

    def join(
        self,
        family: SavedFamily,
        task: str,
        folder: Path,
        update: Weights,
        others: Mapping[str, ClassStatistics],
    ) -> Weights:
        """Move the adapter towards the update, and bring all statistics into its new features."""
        backbone, cache, before = self._backbone, TaskCache(folder), load_adapter(family.weights)
        updates = int(family.weights.get("updates", 0)) + 1
        adapter = _interpolate(before, update, 2 / (updates + 2))
        features = cache.adapted_features(backbone, adapter)
        order = torch.randperm(len(cache.labels), generator=torch.Generator().manual_seed(0))
        rows, parts = order[:DRIFT_SAMPLES], []

        if family.members:
            placed, batches = backbone.place(before), rows.split(BATCH_SIZE)
            old = torch.cat([features_under(backbone, placed, cache.pixels[b]) for b in batches])
            parts.append(fit_drift(old, features[rows])(_load_statistics(family)))
        if others:
            parts += map(fit_drift(cache.gate_features[rows], features[rows]), others.values())
        parts.append(statistics_of(features, cache, cache.trainable))

        classes = {name: len(details["classes"]) for name, details in family.members.items()}
        classes |= {name: len(own.counts) for name, own in others.items()}
        pooled = _save_statistics(parts, classes | {task: len(cache.classes)})
        return save_adapter(adapter) | pooled | {"updates": torch.tensor(updates)}

    def load(self, family: SavedFamily) -> "FamilyClassifier":
        """Load a family for inference."""
        return FamilyClassifier(self._backbone, family)


class FamilyClassifier:
    """One discriminant over all of a family's classes, in its adapter's features."""

    def __init__(self, backbone: Backbone, family: SavedFamily) -> None:
        self._backbone, self._adapter = backbone, backbone.place(load_adapter(family.weights))
        self._classes = {task: details["classes"] for task, details in family.members.items()}
        statistics = _load_statistics(family)
        self._discriminant = Discriminant(statistics, backbone.feature_blocks)
        self._prototypes = self._discriminant.prototypes(statistics)

    @torch.inference_mode()
    def answer(
        self, encoding: Encoding, rows: Tensor, members: Sequence[Collection[str]]
    ) -> list[dict[str, MemberAnswer]]:
        """Score each member by its nearest class mean, and return the best few with labels."""
        features = torch.cat([self._features(encoding, batch) for batch in rows.split(BATCH_SIZE)])
        logits = self._discriminant.cosines(features, self._prototypes) / TEMPERATURE
        parts = logits.split(list(map(len, self._classes.values())), 1)
        by_task = dict(zip(self._classes, parts, strict=True))
        scores = {task: own.amax(1).tolist() for task, own in by_task.items()}
        answers = []
        for row, allowed in enumerate(members):
            best = sorted(allowed, key=lambda task: (-scores[task][row], task))[:MAX_ANSWERS]
            answers.append(
                {
                    task: MemberAnswer(
                        math.exp(scores[task][row] - scores[best[0]][row]),
                        best_label(self._classes[task], by_task[task][row]),
                    )
                    for task in best
                }
            )
        return answers

    def _features(self, encoding: Encoding, rows: Tensor) -> Tensor:
        lower = lower_activations(encoding, rows.tolist(), default_depth(len(self._backbone)))
        return self._backbone.adapted_features(lower, [Segment(self._adapter, len(rows))])


def fit_drift(before: Tensor, after: Tensor) -> Callable[[ClassStatistics], ClassStatistics]:
    """Return a function that moves class means as these [samples, width] features have moved.

    It is a ridge regression of the change, solved in the dual, so it shrinks towards a plain shift.
    """
    origin, change = before.mean(0), after - before
    centred, shift = before - origin, change.mean(0)
    ridge = DRIFT_RIDGE * before.numel() * torch.eye(len(before))
    dual = torch.linalg.solve(centred @ centred.T + ridge, change - shift)
    return lambda old: replace(
        old, means=old.means + shift + (old.means - origin) @ centred.T @ dual
    )


def _save_statistics(parts: Sequence[ClassStatistics], classes: Mapping[str, int]) -> Weights:
    """Pool the members' statistics, and record which of the classes are whose."""
    rows = torch.arange(sum(classes.values())).split(list(classes.values()))
    names = (f"rows.{member}" for member in classes)
    pooled = ClassStatistics.pool(parts, POOLED_RANK)
    return pooled.save(STATISTICS) | dict(zip(names, rows, strict=True))


def _load_statistics(family: SavedFamily) -> ClassStatistics:
    """Return the classes of the present members. The covariance is still that of all who joined."""
    pooled = ClassStatistics.load(family.weights, STATISTICS)
    rows = torch.cat([family.weights[f"rows.{member}"] for member in family.members])
    share = float(pooled.counts[rows].sum()) / pooled.samples
    return ClassStatistics(
        pooled.counts[rows], pooled.means[rows], pooled.factor * share**0.5, pooled.squares * share
    )


def _interpolate(start: Adapter, end: Adapter, share: float) -> Adapter:
    """Move an adapter's factors part of the way to another's. An empty one changes nothing."""
    start = start or {k: w * k.endswith(".down") for k, w in end.items()}
    return {name: start[name].lerp(factor, share).half().float() for name, factor in end.items()}
