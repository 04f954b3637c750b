"""Linear probes: logistic regression on frozen features, and its validation.

A probe is a complete expert by itself, and also initialises the head of a branch.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workloads.classification.cache import TaskCache
from workloads.moments import moments, whitening
from workloads.rows import Rows

PENALTIES = (0.3, 0.03, 0.003, 0.0003)
"""The L2 penalties to try."""
RIDGE = 0.5
"""Directions with more within-class variance than this are scaled down before the fit."""
Z_95 = 1.96
TEMPERATURES = torch.logspace(-1.5, 1, 61)


@dataclass(frozen=True)
class ValidationResult:
    """Class-balanced metrics of a model's logits on the validation samples."""

    logits: Tensor
    """[validation samples, classes], already divided by the temperature."""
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

    def __str__(self) -> str:
        return "{:.1%} (95% interval {:.0%} to {:.0%})".format(self.accuracy, *self.interval)

    @property
    def score(self) -> float:
        """The mean of accuracy and exp(-log loss). It is less noisy than accuracy alone."""
        return (self.accuracy + math.exp(-self.log_loss)) / 2


@dataclass(frozen=True)
class Probe:
    """A fitted linear head, with its L2 penalty and its validation result."""

    head: nn.Linear
    penalty: float
    result: ValidationResult


class LogisticRegression:
    """Class-balanced multinomial logistic regression on the samples that a mask selects.

    The features are whitened by their within-class covariance, so the L2 penalty is heaviest along
    the directions in which samples of one class vary most.
    """

    def __init__(self, features: Rows, cache: TaskCache, mask: Tensor) -> None:
        self._features, self._cache, self._mask = features, cache, mask
        means, covariance = moments(features, cache.labels, mask)
        self._centre = means.mean(0)
        self._whitening = whitening(covariance / RIDGE, 1)

    def fit(self, penalty: float) -> nn.Linear:
        """Fit by L-BFGS, and return a head that takes the original, unwhitened features."""
        cache = self._cache
        linear = nn.Linear(self._features.width, len(cache.classes))
        nn.init.zeros_(linear.weight)
        nn.init.zeros_(linear.bias)
        weights = cache.class_weights(self._mask) / self._mask.sum()
        optimizer = torch.optim.LBFGS(
            linear.parameters(), max_iter=60, history_size=10, line_search_fn="strong_wolfe"
        )

        def loss() -> Tensor:
            optimizer.zero_grad()
            total = penalty * linear.weight.square().sum()
            total.backward()
            for rows, chunk in self._features.chunks(self._mask):
                logits = F.linear(chunk, *self._unwhiten(linear))
                part = F.cross_entropy(logits, cache.labels[rows], weights, reduction="sum")
                part.backward()
                total = total.detach() + part.detach()
            return total

        optimizer.step(loss)
        linear.weight.data, linear.bias.data = (part.detach() for part in self._unwhiten(linear))
        return linear

    def _unwhiten(self, head: nn.Linear) -> tuple[Tensor, Tensor]:
        weight = head.weight @ self._whitening.T
        return weight, head.bias - weight @ self._centre


def probe(features: Rows, cache: TaskCache) -> Probe:
    """Fit a linear probe for each L2 penalty, and return the one with the least validation loss."""
    regression, probes = LogisticRegression(features, cache, cache.training), []
    for penalty in PENALTIES:
        head = regression.fit(penalty)
        with torch.no_grad():
            logits = torch.cat([head(chunk) for _, chunk in features.chunks(cache.validation)])
        probes.append(Probe(head, penalty, validate_logits(logits, cache)))
    return min(probes, key=lambda probe: probe.result.log_loss)


def validate_logits(logits: Tensor, cache: TaskCache) -> ValidationResult:
    """Calibrate [validation samples, classes] logits, and measure them against the labels.

    Calibration is by temperature scaling (Guo et al., 2017), on a grid.
    """
    labels = cache.labels[cache.validation]
    weights = cache.class_weights(cache.validation)[labels] / len(labels)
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
        logits / temperature, temperature, accuracy, float(losses.min()), effective_samples
    )


@torch.no_grad()
def scale(head: nn.Module, factor: float) -> None:
    """Multiply a linear head's logits by a factor, in place."""
    for parameter in head.parameters():
        parameter.mul_(factor)
