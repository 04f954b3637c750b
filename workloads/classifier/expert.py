"""An expert: a linear head on the frozen features, and an optional branch."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from workloads.base import MAX_TOP_K, Encoding, Json, SavedExpert, Weights
from workloads.batching import batched
from workloads.class_statistics import ClassStatistics
from workloads.classifier.adapters import Adapter, load_adapter
from workloads.classifier.backbone import Backbone
from workloads.classifier.branches import Branch
from workloads.classifier.head import fit_head
from workloads.discriminant import linear_layer

STATISTICS = "statistics."
"""The prefix of the class statistics in an adapter's features, in a stored file."""


class Adapted(NamedTuple):
    """An adapter that is ready for inference, with the head that its statistics give."""

    adapter: Adapter
    depth: int
    head: nn.Linear


@dataclass(eq=False)
class Classifier:
    """An early-exit classifier: the branch runs only where the linear head is not confident.

    For those inputs, the result is a weighted sum of the head's logits and the branch's.
    """

    backbone: Backbone
    classes: list[str]
    head: nn.Linear
    branch: Adapted | Branch | None
    logit_weights: Sequence[float]
    """Of the head's logits and of the branch's."""
    early_exit_threshold: float
    """The confidence above which the head answers alone."""

    @classmethod
    def load(cls, backbone: Backbone, saved: SavedExpert, tuned: Branch | None = None) -> Self:
        """Load a saved expert for inference. `tuned` is its branch, if that is not an adapter."""
        weights, depth = saved.weights, saved.details["depth"]
        branch: Adapted | Branch | None = tuned
        if adapter := load_adapter(weights):
            branch = Adapted(backbone.place(adapter), depth, adapted_head(backbone, weights))
        blend = weights["says"].tolist(), weights["sure"].item()
        return cls(backbone, saved.details["classes"], frozen_head(weights), branch, *blend)

    def answer(self, encoding: Encoding, rows: Tensor) -> list[Json]:
        """Return the label and its confidence for each of `rows`, [some] indices into the batch."""
        return answer_pairs(self.backbone, encoding, [(row, self) for row in rows.tolist()])

    def is_unsure(self, head_logits: Tensor) -> Tensor:
        """Return the [batch] mask of the inputs that the branch runs for."""
        return head_logits.softmax(1).amax(1) <= self.early_exit_threshold

    def blend(self, head_logits: Tensor, branch_logits: Tensor) -> Tensor:
        """Return the logits of inputs that the branch has run for."""
        head_weight, branch_weight = self.logit_weights
        return head_weight * head_logits + branch_weight * branch_logits


class Calibration(NamedTuple):
    """The factors on an expert's logits."""

    head_scale: float
    """Calibrates the head on the frozen features, which `fit_head` leaves uncalibrated."""
    head_weight: float
    """Of that calibrated head, where it is blended with the branch."""
    branch_weight: float

    @classmethod
    def load(cls, weights: Weights) -> Self:
        """Read it from a saved expert of format 2."""
        return cls(weights["head_scale"].item(), *weights["says"].tolist())


def save_classifier(
    head: nn.Linear, branch: Weights, calibration: Calibration, early_exit_threshold: float
) -> Weights:
    """Return the tensors that `Classifier.load` reads, from an uncalibrated head and a branch."""
    head_scale, *blend = calibration
    calibrated = {name: head_scale * w for name, w in head.state_dict(prefix="head.").items()}
    values = {"head_scale": head_scale, "says": blend, "sure": early_exit_threshold}
    return (
        calibrated | branch | {k: torch.tensor(v, dtype=torch.float32) for k, v in values.items()}
    )


def frozen_head(weights: Weights) -> nn.Linear:
    """Return a saved expert's calibrated head on the frozen features."""
    return linear_layer(weights["head.weight"], weights["head.bias"])


def adapted_head(backbone: Backbone, weights: Weights) -> nn.Linear:
    """Derive the uncalibrated head on a saved expert's adapted features."""
    return fit_head(ClassStatistics.load(weights, STATISTICS), backbone.statistics)


def answer_pairs(
    backbone: Backbone, encoding: Encoding, pairs: Sequence[tuple[int, Classifier]]
) -> list[Json]:
    """Answer each (row, expert) pair."""
    rows = defaultdict(list)
    for row, expert in pairs:
        rows[expert].append(row)
    logits = expert_logits(backbone, encoding, rows)
    answers = {expert: iter(best_labels(expert.classes, own)) for expert, own in logits.items()}
    return [next(answers[expert]) for _, expert in pairs]


@torch.inference_mode()
def expert_logits(
    backbone: Backbone, encoding: Encoding, rows: Mapping[Classifier, list[int]]
) -> dict[Classifier, Tensor]:
    """Return each expert's logits for its rows. All adapters of one depth share their passes."""
    logits = {expert: expert.head(encoding.features[own]) for expert, own in rows.items()}
    masks = {expert: expert.is_unsure(own) for expert, own in logits.items() if expert.branch}
    unsure = {e: list(compress(rows[e], mask.tolist())) for e, mask in masks.items() if mask.any()}
    for expert, further in _branch_logits(backbone, encoding, unsure):
        logits[expert][masks[expert]] = expert.blend(logits[expert][masks[expert]], further)
    return logits


def best_labels(classes: Sequence[str], logits: Tensor) -> list[Json]:
    """Make each input's answer from [batch, classes] logits."""
    confidences, indices = logits.softmax(1).topk(min(MAX_TOP_K, len(classes)))
    rankings = (
        list(zip(map(classes.__getitem__, order), own, strict=True))
        for order, own in zip(indices.tolist(), confidences.tolist(), strict=True)
    )
    return [
        {"label": ranking[0][0], "confidence": round(ranking[0][1], 4), "ranking": ranking}
        for ranking in rankings
    ]


def _branch_logits(
    backbone: Backbone, encoding: Encoding, rows: Mapping[Classifier, list[int]]
) -> Iterator[tuple[Classifier, Tensor]]:
    by_depth: dict[int, dict[Classifier, Adapted]] = defaultdict(dict)
    for expert, own in rows.items():
        if isinstance(branch := expert.branch, Adapted):
            by_depth[branch.depth][expert] = branch
        elif branch:
            lowers = (backbone.resume(encoding, batch, branch.depth) for batch in batched(own))
            yield expert, torch.cat(list(map(branch, lowers))).cpu()
    for depth, branches in by_depth.items():
        together = [row for expert in branches for row in rows[expert]]
        adapters = [own.adapter for expert, own in branches.items() for _ in rows[expert]]
        features = backbone.resumed_features(encoding, together, adapters, depth)
        parts = features.split([len(rows[expert]) for expert in branches])
        for (expert, adapted), part in zip(branches.items(), parts, strict=True):
            yield expert, adapted.head(part)
