"""Logistic regression on fixed features: a whole expert by itself, and the start of a branch."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workloads.classification.cache import TaskCache
from workloads.moments import moments, whitening
from workloads.rows import Rows

PENALTIES = (0.3, 0.03, 0.003, 0.0003)
RIDGE = 0.5
"""Directions in which a class varies by more than this are scaled down before the fit."""
Z_95 = 1.96
TEMPERATURES = torch.logspace(-1.5, 1, 61)


@dataclass(frozen=True)
class Verdict:
    """How some logits fare on the validation data, with every class counting equally."""

    logits: Tensor
    """At the temperature that best calibrates them."""
    temperature: float
    accuracy: float
    log_loss: float
    samples: float
    """The effective sample size: fewer than there are, if the classes are uneven."""

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% confidence interval for the accuracy."""
        p, prior = self.accuracy, Z_95**2 / self.samples
        half = math.sqrt(prior * p * (1 - p) + prior**2 / 4)
        low, high = (round((p + prior / 2 + side) / (1 + prior), 4) for side in (-half, half))
        return max(0, low), min(1, high)

    def __str__(self) -> str:
        return "{:.1%} (95% interval {:.0%} to {:.0%})".format(self.accuracy, *self.interval)

    @property
    def score(self) -> float:
        """Half accuracy, and half the right class's mean probability, which luck sways less."""
        return (self.accuracy + math.exp(-self.log_loss)) / 2


@dataclass(frozen=True)
class Probe:
    """The best head for some features."""

    head: nn.Linear
    penalty: float
    verdict: Verdict


class Regression:
    """Fits heads to some rows, with weights penalised by how much the classes vary along them."""

    def __init__(self, features: Rows, cache: TaskCache, mask: Tensor) -> None:
        self._features, self._cache, self._mask = features, cache, mask
        means, covariance = moments(features, cache.labels, mask)
        self._centre = means.mean(0)
        self._whitening = whitening(covariance / RIDGE, 1)

    def fit(self, penalty: float) -> nn.Linear:
        cache = self._cache
        white = nn.Linear(self._features.width, len(cache.classes))
        nn.init.zeros_(white.weight)
        nn.init.zeros_(white.bias)
        weights = cache.class_weights(self._mask) / self._mask.sum()
        optimizer = torch.optim.LBFGS(
            white.parameters(), max_iter=60, history_size=10, line_search_fn="strong_wolfe"
        )

        def loss() -> Tensor:
            optimizer.zero_grad()
            total = penalty * white.weight.square().sum()
            total.backward()
            for rows, chunk in self._features.chunks(self._mask):
                logits = F.linear(chunk, *self._unwhiten(white))
                part = F.cross_entropy(logits, cache.labels[rows], weights, reduction="sum")
                part.backward()
                total = total.detach() + part.detach()
            return total

        optimizer.step(loss)
        white.weight.data, white.bias.data = (part.detach() for part in self._unwhiten(white))
        return white

    def _unwhiten(self, head: nn.Linear) -> tuple[Tensor, Tensor]:
        weight = head.weight @ self._whitening.T
        return weight, head.bias - weight @ self._centre


def probe(features: Rows, cache: TaskCache) -> Probe:
    regression, probes = Regression(features, cache, cache.training), []
    for penalty in PENALTIES:
        head = regression.fit(penalty)
        with torch.no_grad():
            logits = torch.cat([head(chunk) for _, chunk in features.chunks(cache.validation)])
        probes.append(Probe(head, penalty, judge(logits, cache)))
    return min(probes, key=lambda probe: probe.verdict.log_loss)


def judge(logits: Tensor, cache: TaskCache) -> Verdict:
    """`logits` holds a row for each validation sample, in order."""
    labels = cache.labels[cache.validation]
    weights = cache.class_weights(cache.validation)[labels] / len(labels)
    # Platt's smoothing: n right answers are no proof of certainty.
    doubt = 2 / (len(labels) + 2)
    losses = torch.stack(
        [
            weights @ F.cross_entropy(logits / t, labels, reduction="none", label_smoothing=doubt)
            for t in TEMPERATURES
        ]
    )
    temperature = float(TEMPERATURES[losses.argmin()])
    accuracy = round(float(weights @ (logits.argmax(1) == labels).float()), 4)
    samples = 1 / float(weights.square().sum())
    return Verdict(logits / temperature, temperature, accuracy, float(losses.min()), samples)


@torch.no_grad()
def scale(head: nn.Module, factor: float) -> None:
    for parameter in head.parameters():
        parameter.mul_(factor)
