"""A family's shared model: one adapter, and every member's class statistics in its features.

Each new member tunes the adapter, which then moves part of the way to the result. The old members'
samples are gone, so their class means are moved by a regression that is fitted to the new member's
features before and after. docs/method.md has the reasons.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from workloads.base import ClassMapping, Encoding, MemberAnswer, SavedFamily, Weights
from workloads.class_statistics import ClassStatistics
from workloads.classifier.adapters import interpolate, load_adapter, save_adapter
from workloads.classifier.backbone import Backbone
from workloads.classifier.cache import ExtensionCache, TaskCache
from workloads.classifier.depths import default_depth
from workloads.classifier.drift import drift_rows, fit_drift
from workloads.classifier.expert import STATISTICS, best_labels
from workloads.classifier.head import statistics_of
from workloads.discriminant import Discriminant

TEMPERATURE = 0.035
"""Turns cosines into probabilities."""
MAX_ANSWERS = 5


class AdapterFamilies:
    """The `Families` of a classifier."""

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
        adapter = interpolate(before, update, 2 / (updates + 2))
        features = cache.adapted_features(backbone, adapter)
        rows, parts = drift_rows(len(cache.labels)), []

        if family.members:
            placed, batches = backbone.place(before), rows.split(backbone.batch_size)
            old = torch.cat([backbone.features(cache.inputs[b], placed) for b in batches])
            parts.append(fit_drift(old, features[rows])(_load_statistics(family, family.members)))
        if others:
            parts += map(fit_drift(cache.gate_features[rows], features[rows]), others.values())
        parts.append(statistics_of(features, cache, backbone.statistics, cache.trainable))

        classes = {name: len(details["classes"]) for name, details in family.members.items()}
        classes |= {name: len(own.counts) for name, own in others.items()}
        pooled = _save_statistics(
            parts, classes | {task: len(cache.classes)}, 2 * backbone.statistics.rank
        )
        return save_adapter(adapter) | pooled | {"updates": torch.tensor(updates)}

    def extend(self, family: SavedFamily, task: str, folder: Path) -> Weights:
        """Add a member's new samples to its statistics. The adapter stays as it is."""
        cache = ExtensionCache(folder)
        features = cache.adapted_features(self._backbone, load_adapter(family.weights))
        prior = cache.carry_over(_load_statistics(family, [task]), features)
        return _with_member(family, task, prior.including(features, cache.labels, cache.trainable))

    def relabel(self, family: SavedFamily, task: str, mapping: ClassMapping) -> Weights:
        """Merge or drop a member's classes."""
        return _with_member(family, task, _load_statistics(family, [task]).relabel(mapping))

    def load(self, family: SavedFamily) -> "FamilyClassifier":
        """Load a family for inference."""
        return FamilyClassifier(self._backbone, family)


class FamilyClassifier:
    """One discriminant over all of a family's classes, in its adapter's features."""

    def __init__(self, backbone: Backbone, family: SavedFamily) -> None:
        self._backbone, self._adapter = backbone, backbone.place(load_adapter(family.weights))
        self._classes = {task: details["classes"] for task, details in family.members.items()}
        statistics = _load_statistics(family, family.members)
        self._discriminant = Discriminant(
            statistics, backbone.statistics.feature_blocks, backbone.statistics.ridge
        )
        self._prototypes = self._discriminant.prototypes(statistics)

    @torch.inference_mode()
    def answer(
        self, encoding: Encoding, rows: Tensor, members: Sequence[Collection[str]]
    ) -> list[dict[str, MemberAnswer]]:
        """Score each member by its nearest class mean, and return the best few with labels."""
        adapters, depth = [self._adapter] * len(rows), default_depth(len(self._backbone))
        features = self._backbone.resumed_features(encoding, rows.tolist(), adapters, depth)
        logits = self._discriminant.cosines(features, self._prototypes) / TEMPERATURE
        parts = logits.split(list(map(len, self._classes.values())), 1)
        by_task = dict(zip(self._classes, parts, strict=True))
        scores = {task: own.amax(1).tolist() for task, own in by_task.items()}
        best = [
            sorted(allowed, key=lambda task: (-scores[task][row], task))[:MAX_ANSWERS]
            for row, allowed in enumerate(members)
        ]
        labels = {}
        for task in {task for tasks in best for task in tasks}:
            own = [row for row, tasks in enumerate(best) if task in tasks]
            answers = best_labels(self._classes[task], by_task[task][own])
            labels[task] = dict(zip(own, answers, strict=True))
        return [
            {
                task: MemberAnswer(
                    math.exp(scores[task][row] - scores[tasks[0]][row]), labels[task][row]
                )
                for task in tasks
            }
            for row, tasks in enumerate(best)
        ]


def _with_member(family: SavedFamily, task: str, statistics: ClassStatistics) -> Weights:
    """Return a family's weights with these statistics in place of one member's."""
    classes = {name: len(own["classes"]) for name, own in family.members.items() if name != task}
    rest = [_load_statistics(family, classes)] if classes else []
    pooled = _save_statistics(
        [*rest, statistics], classes | {task: len(statistics.counts)}, len(statistics.factor)
    )
    adapter = save_adapter(load_adapter(family.weights))
    return adapter | pooled | {"updates": family.weights["updates"]}


def _save_statistics(
    parts: Sequence[ClassStatistics], classes: Mapping[str, int], rank: int
) -> Weights:
    """Pool the members' statistics, and record which of the classes are whose."""
    rows = torch.arange(sum(classes.values())).split(list(classes.values()))
    names = (f"rows.{member}" for member in classes)
    pooled = ClassStatistics.pool(parts, rank)
    return pooled.save(STATISTICS) | dict(zip(names, rows, strict=True))


def _load_statistics(family: SavedFamily, members: Iterable[str]) -> ClassStatistics:
    """Return the classes of some members. The covariance is still that of all who joined."""
    pooled = ClassStatistics.load(family.weights, STATISTICS)
    rows = torch.cat([family.weights[f"rows.{member}"] for member in members])
    share = float(pooled.counts[rows].sum()) / pooled.samples
    return ClassStatistics(
        pooled.counts[rows], pooled.means[rows], pooled.factor * share**0.5, pooled.squares * share
    )
