"""Logistic regression on fixed features: a whole expert by itself, and the start of a deep one."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workloads.classification.cache import TaskCache
from workloads.rows import Rows

PENALTIES = (0.3, 0.03, 0.003, 0.0003)
TEMPERATURES = torch.logspace(-1.5, 1, 61)


@dataclass(frozen=True)
class Verdict:
    """How some logits fare on the validation data, with every class counting equally."""

    accuracy: float
    temperature: float
    """The one that best calibrates them."""
    log_loss: float
    """At that temperature."""

    @property
    def score(self) -> float:
        return self.accuracy - 1e-6 * self.log_loss  # the loss only breaks ties


@dataclass(frozen=True)
class Probe:
    """The best head for some features."""

    head: nn.Linear
    penalty: float
    verdict: Verdict


def probe(features: Rows, cache: TaskCache) -> Probe:
    probes = []
    for penalty in PENALTIES:
        head = fit_head(features, cache, cache.training, penalty)
        with torch.no_grad():
            logits = torch.cat([head(chunk) for _, chunk in features.chunks(cache.validation)])
        probes.append(Probe(head, penalty, judge(logits, cache)))
    return min(probes, key=lambda probe: probe.verdict.log_loss)


def fit_head(features: Rows, cache: TaskCache, mask: Tensor, penalty: float) -> nn.Linear:
    head = nn.Linear(features.width, len(cache.classes))
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)
    weights = cache.class_weights(mask) / mask.sum()
    optimizer = torch.optim.LBFGS(
        head.parameters(), max_iter=60, history_size=10, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = penalty * head.weight.square().sum()
        total.backward()
        for indices, chunk in features.chunks(mask):
            part = F.cross_entropy(head(chunk), cache.labels[indices], weights, reduction="sum")
            part.backward()
            total = total.detach() + part.detach()
        return total

    optimizer.step(loss)
    return head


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
    accuracy = weights @ (logits.argmax(1) == labels).float()
    return Verdict(
        round(float(accuracy), 4), float(TEMPERATURES[losses.argmin()]), float(losses.min())
    )


@torch.no_grad()
def calibrate(head: nn.Linear, temperature: float) -> nn.Linear:
    for parameter in head.parameters():
        parameter.div_(temperature)
    return head
