"""Linear heads from class statistics, and their validation and calibration."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workloads.base import Json
from workloads.class_statistics import ClassStatistics
from workloads.classifier.cache import TaskCache
from workloads.discriminant import Discriminant
from workloads.rows import Rows
from workloads.settings import GateSettings

ONE_BLOCK = GateSettings()
"""The settings for features that are not split into blocks."""
ENOUGH_HELD_OUT = 300
"""Cross-validation holds out no more folds once they have had this many samples."""
Z_95 = 1.96
TEMPERATURES = torch.logspace(-2, 1, 73)


@dataclass(frozen=True)
class ValidationResult:
    """Class-balanced metrics of a model's logits on the validation samples."""

    logits: Tensor
    """[validation samples, classes], already divided by the temperature."""
    labels: Tensor
    """[validation samples]"""
    temperature: float
    accuracy: float
    log_loss: float
    effective_samples: float
    """Kish's effective sample size, which is below the count if the classes are imbalanced."""

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson score interval of the accuracy."""
        p, prior = self.accuracy, Z_95**2 / self.effective_samples
        half = math.sqrt(prior * p * (1 - p) + prior**2 / 4)
        low, high = (round((p + prior / 2 + side) / (1 + prior), 4) for side in (-half, half))
        return max(0, low), min(1, high)

    @property
    def details(self) -> Json:
        """The figures that `tasks` shows."""
        return {
            "validation_accuracy": self.accuracy,
            "validation_interval": list(self.interval),
            "validation_samples": len(self.labels),
        }

    def __str__(self) -> str:
        return "{:.1%} (95% interval {:.0%} to {:.0%})".format(self.accuracy, *self.interval)

    @property
    def score(self) -> float:
        """The mean of accuracy and exp(-log loss). It is less noisy than accuracy alone."""
        return (self.accuracy + math.exp(-self.log_loss)) / 2


def fit_head(statistics: ClassStatistics, settings: GateSettings = ONE_BLOCK) -> nn.Linear:
    """Return the uncalibrated linear discriminant of these classes."""
    return Discriminant(statistics, settings.feature_blocks, settings.ridge).head(statistics)


def statistics_of(
    features: Rows, cache: TaskCache, settings: GateSettings, mask: Tensor
) -> ClassStatistics:
    """Return the statistics of the samples that a mask selects."""
    return ClassStatistics.of(features, cache.labels, settings.rank, mask)


def validate_head(
    features: Rows, cache: TaskCache, settings: GateSettings = ONE_BLOCK
) -> ValidationResult:
    """Fit a head to the training samples, and measure it on the validation samples."""
    head = fit_head(statistics_of(features, cache, settings, cache.training), settings)
    return validate_logits(_logits(head, features, cache.validation), cache)


def calibrated_head(features: Rows, cache: TaskCache) -> nn.Linear:
    """Fit a head to the training samples, and calibrate it on the validation samples."""
    head = fit_head(statistics_of(features, cache, ONE_BLOCK, cache.training))
    scale(head, 1 / validate_logits(_logits(head, features, cache.validation), cache).temperature)
    return head


def cross_validate_head(
    features: Rows, cache: TaskCache, settings: GateSettings
) -> ValidationResult:
    """Measure a head on several folds, which a small task needs for a usable estimate.

    It is only fair on features that were not trained on these samples.
    """
    result = hold_out(
        partial(statistics_of, features, cache, settings), features, cache, settings, cache.folds
    )
    assert result  # a new task has a class of two samples
    return result


def hold_out(
    fit: Callable[[Tensor], ClassStatistics],
    features: Rows,
    cache: TaskCache,
    settings: GateSettings,
    folds: Tensor,
) -> ValidationResult | None:
    """Hold out each of these folds in turn, from the statistics that `fit` gives for a mask.

    Returns None if every sample that was held out was the only one of its class.
    """
    logits, labels = [], []
    for fold in folds.unique():
        statistics = fit(cache.trainable & ~cache.mislabelled & (cache.folds != fold))
        held_out = (
            (cache.folds == fold) & ~cache.mislabelled & (statistics.counts > 0)[cache.labels]
        )
        if held_out.any():
            scores = _logits(fit_head(statistics, settings), features, held_out)
            logits.append(scores.where(statistics.counts > 0, scores.amin(1, keepdim=True)))
            labels.append(cache.labels[held_out])
        if sum(map(len, labels)) >= ENOUGH_HELD_OUT:
            break
    return measure(torch.cat(logits), torch.cat(labels)) if labels else None


def validate_logits(logits: Tensor, cache: TaskCache) -> ValidationResult:
    """Calibrate [validation samples, classes] logits, and measure them against the labels."""
    return measure(logits, cache.labels[cache.validation])


def _logits(head: nn.Linear, features: Rows, mask: Tensor) -> Tensor:
    return torch.cat([head(chunk) for _, chunk in features.chunks(mask)])


def measure(logits: Tensor, labels: Tensor) -> ValidationResult:
    """Calibrate by temperature scaling (Guo et al., 2017) on a grid, and compute the metrics."""
    counts = labels.bincount()
    weights = 1 / (counts[labels] * counts.count_nonzero())
    # Smoothed targets (Platt, 1999) keep a perfect score on few samples from implying certainty.
    smoothing = 2 / (len(labels) + 2)
    losses = torch.stack(
        [
            weights
            @ F.cross_entropy(logits / t, labels, reduction="none", label_smoothing=smoothing)
            for t in TEMPERATURES
        ]
    )
    temperature = float(TEMPERATURES[losses.argmin()])
    accuracy = round(float(weights @ (logits.argmax(1) == labels).float()), 4)
    effective_samples = 1 / float(weights.square().sum())
    return ValidationResult(
        logits / temperature, labels, temperature, accuracy, float(losses.min()), effective_samples
    )


@torch.no_grad()
def scale(head: nn.Module, factor: float) -> None:
    """Multiply a linear head's logits by a factor, in place."""
    for parameter in head.parameters():
        parameter.mul_(factor)
