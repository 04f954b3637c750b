"""Reads the linear gates of store format 1, and reranks them so that they give their old answers.

Nothing here applies to a task that is learned now, or to a route in which such a task is close. The
constants are part of the format: do not tune them.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from cachetools import LRUCache, cachedmethod
from torch import Tensor

from orchestrator.gating.kinds.linear.statistics import EPSILON, covariance_factor
from orchestrator.gating.routes import Score
from orchestrator.store.files import DamageError
from workloads.base import Weights
from workloads.discriminant import whitening

if TYPE_CHECKING:
    from orchestrator.gating.kinds.base import GateLookup

NEIGHBOURS = 10
"""The number of gates whose covariances are pooled."""
CLOSENESS_POWER = 3
"""A gate's weight in the pool falls with its error to this power."""
AMPLE_SAMPLES = 300
"""A gate's weight in the pool grows with its number of samples, up to this many."""
RIDGE = 0.07
"""Regularises the pooled covariance before it is inverted."""
BETWEEN_CLASS_SHARE = 0.1
"""The share of the between-class covariance that is added, as inputs stray to other classes."""
ERROR_WEIGHT = 0.3
"""The weight of a gate's log error, beside the cosine similarity to its nearest prototype."""
CENTROID_WEIGHT = 0.005
"""The weight of the squared distance to a task's centroid, beside that cosine similarity."""
DUPLICATE_GAP = 0.25
"""An augmentation is ignored if it cuts a task's distance to another task to this share or less."""
CONFIDENCE_WEIGHT = 0.04
"""The weight of an expert's log confidence, beside that cosine similarity."""
SHARPNESS = 2.0
"""Reranking uses the gates' temperature divided by this."""


def is_format_1(gate: Weights) -> bool:
    """Whether a gate was stored as an encoder and a total count, not as class statistics."""
    return "samples" in gate


def recover_statistics(gate: Weights, shrinkage: float) -> Weights:
    """Return the class statistics that a format-1 gate lacks.

    Its classes are taken to be of one size, and the variance outside its rank to be isotropic.
    """
    encoder, samples, (classes, width) = gate["encoder"], gate["samples"], gate["means"].shape
    factor = encoder * (samples * shrinkage / (1 - encoder.square().sum(1, keepdim=True))).sqrt()
    training_error = gate["usual_error"] * (2 - 1 / gate["scale"])
    outside = (training_error - shrinkage * encoder.square().sum()).clamp(min=0)
    squares = factor.square().sum(0) + samples * outside / width
    return {"counts": (samples / classes).repeat(classes), "factor": factor, "squares": squares}


class Prototypes(NamedTuple):
    """One task in the whitened space of a `PooledMetric`."""

    directions: Tensor
    """[shifts * classes, width]: the unit vector of each class mean under each augmentation."""
    centroids: Tensor
    """[shifts, width]: the mean of the class means under each augmentation."""
    centroid_reliability: float
    """The share of its distance from the first task that is not due to sampling classes."""


class PooledMetric:
    """A Mahalanobis metric whose covariance is pooled over a task and its neighbours."""

    def __init__(self, gates: Sequence[Weights], errors: Sequence[float]) -> None:
        """`gates` come nearest first, and `errors` are theirs on the first one's class means."""
        nearest_other = errors[1] if len(errors) > 1 else errors[0]
        closeness = (nearest_other / torch.tensor(errors)).clamp(max=1) ** CLOSENESS_POWER
        samples = torch.stack([gate["counts"].sum() for gate in gates])
        weights = closeness * samples.clamp(max=AMPLE_SAMPLES)
        weights /= weights.sum()
        centroids = torch.stack([gate["means"].mean(0) for gate in gates])

        # The covariance is Σ_g w_g (W_g + BETWEEN_CLASS_SHARE B_g), for each gate's within-class
        # covariance W and between-class covariance B. It is FᵀF, for a [rows, width] factor F.
        within, offsets = [], []
        for gate, centroid, weight in zip(gates, centroids, weights, strict=True):
            within.append(covariance_factor(gate) * weight.sqrt())
            offsets.append((gate["means"] - centroid) * (weight / len(gate["means"])).sqrt())
        between = torch.cat(offsets)
        factor = torch.cat([*within, between * math.sqrt(BETWEEN_CLASS_SHARE)])
        self._whitening = whitening(factor.T @ factor, RIDGE)
        self._origin = weights @ centroids
        self._centroids = self._whiten(centroids)

        # In whitened space, adding B to the covariance shrinks the axis of each singular value s.
        # By the Woodbury identity, a squared distance |x|² becomes |x|² - |A x|², where the rows of
        # A [classes, width] are those axes times s / √(1 + s²).
        left, sizes, axes = torch.linalg.svd(between @ self._whitening, full_matrices=False)
        discounts = sizes / (1 + sizes.square()).sqrt()
        self._class_axes = axes * discounts[:, None]
        self._classes = [len(gate["means"]) for gate in gates]
        self._class_variance = _class_variance((left * discounts).square().sum(1), self._classes)

    def prototypes(self, gate: Weights) -> Prototypes:
        """Whiten a task's class means.

        An augmentation that turns the task into a neighbour is dropped: if one task is another in
        grey, grey inputs belong to the grey one.
        """
        rows = torch.cat([gate["means"] - self._origin, gate["shifts"]]) @ self._whitening
        means, shifts = rows.tensor_split([len(gate["means"])])
        centroids = means.mean(0) + shifts
        gaps = self._domain_distances(centroids, self._centroids)
        kept = (gaps >= DUPLICATE_GAP * gaps[0]).all(1)
        kept[0] = True  # the unaugmented task, whatever rounding makes of a distance of zero
        directions = F.normalize((shifts[kept, None] + means).flatten(0, 1), dim=1)
        sampling_variance = self._class_variance * (1 / len(means) + 1 / self._classes[0])
        reliability = max(0, 1 - sampling_variance / max(float(gaps[0, 0]), EPSILON))
        return Prototypes(directions, centroids[kept], reliability)

    def similarities(self, features: Tensor, tasks: Sequence[Prototypes]) -> Tensor:
        """Return the [batch, tasks] similarities of [batch, width] features.

        Each is the cosine with the task's nearest prototype, less a penalty for being further from
        its centroid than from the first task's. The first task must be the metric's first gate.
        """
        white = self._whiten(features)
        unit = F.normalize(white, dim=1)
        cosines = torch.stack([(unit @ task.directions.T).amax(1) for task in tasks], 1)
        gaps = self._domain_distances(white, torch.cat([task.centroids for task in tasks]))
        by_task = gaps.split([len(task.centroids) for task in tasks], 1)
        distances = torch.stack([shifts.amin(1) for shifts in by_task], 1)
        weights = CENTROID_WEIGHT * torch.tensor([task.centroid_reliability for task in tasks])
        return cosines - weights * (distances - distances[:, :1])

    def _whiten(self, rows: Tensor) -> Tensor:
        return (rows - self._origin) @ self._whitening

    def _domain_distances(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Return squared distances, with the directions in which classes differ counted as noise.

        What remains is what all of a task's classes share, such as a camera.
        """
        gaps = rows[:, None] - columns
        distances: Tensor = gaps.square().sum(2) - (gaps @ self._class_axes.T).square().sum(2)
        return distances


def _class_variance(leverages: Tensor, classes: Sequence[int]) -> float:
    """Estimate a class's squared distance from its task's centroid, by leave-one-out.

    Two tasks that draw n classes each from one source have centroids about 2/n of this apart. By
    the Sherman-Morrison formula, leaving out a row of weight w turns its leverage h to h/(1 - w h).
    """
    counts = torch.tensor(classes).repeat_interleave(torch.tensor(classes))
    uncentred = leverages * counts / (counts - 1).clamp(min=1)
    weight = 1 + BETWEEN_CLASS_SHARE  # the whitening holds a share of each row too
    return float((uncentred / (1 - weight * uncentred).clamp(min=EPSILON)).sum())


class Format1Reranker:
    """Scores close tasks. Its caches are keyed by gate files, so they outlast commits."""

    def __init__(self, temperature: float) -> None:
        self._sharpness, self._lock = SHARPNESS / temperature, threading.Condition()
        self.confidence_weight = self._sharpness * CONFIDENCE_WEIGHT
        self._metrics: LRUCache[Any, PooledMetric] = LRUCache(32)
        self._prototypes: LRUCache[Any, Prototypes] = LRUCache(1024)

    def rerank(
        self, features: Tensor, close: Sequence[Score], gates: GateLookup
    ) -> dict[str, float]:
        """Return each close task's logit for one input's [width] features, best gate first."""
        best = close[0].task
        neighbours = gates.neighbours(best, gates.weights(gates.file(best))["means"], NEIGHBOURS)
        tasks = [self._prototypes_of(gates.file(task), neighbours, gates) for _, task in close]
        metric = self._metric(neighbours, gates)
        [similarities] = metric.similarities(features[None], tasks).tolist()
        return {
            task: self._sharpness * (similarity - ERROR_WEIGHT * math.log(error))
            for (error, task), similarity in zip(close, similarities, strict=True)
        }

    @cachedmethod(
        lambda self: self._metrics,
        key=lambda self, neighbours, gates: tuple(neighbours),
        condition=lambda self: self._lock,
    )
    def _metric(self, neighbours: dict[str, float], gates: GateLookup) -> PooledMetric:
        intact = {}
        for file in neighbours:
            with suppress(DamageError):  # a neighbour only refines the covariance
                intact[file] = gates.weights(file)
        return PooledMetric([*intact.values()], [neighbours[f] for f in intact])

    @cachedmethod(
        lambda self: self._prototypes,
        key=lambda self, file, neighbours, gates: (file, *neighbours),
        condition=lambda self: self._lock,
    )
    def _prototypes_of(
        self, file: str, neighbours: dict[str, float], gates: GateLookup
    ) -> Prototypes:
        return self._metric(neighbours, gates).prototypes(gates.weights(file))
