"""A classification expert: a linear head on the frozen features, and an optional branch."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, groupby
from typing import NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from workloads.base import MAX_TOP_K, Encoding, Json, SavedExpert, Weights
from workloads.batching import batched
from workloads.class_statistics import ClassStatistics
from workloads.classification.adapters import Adapter, Segment, load_adapter
from workloads.classification.backbone import Backbone
from workloads.classification.branches import CopiedBranch
from workloads.classification.head import fit_head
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
    branch: Adapted | CopiedBranch | None
    logit_weights: Sequence[float]
    """Of the head's logits and of the branch's."""
    early_exit_threshold: float
    """The confidence above which the head answers alone."""

    @classmethod
    def load(cls, backbone: Backbone, saved: SavedExpert) -> Self:
        """Load a saved expert for inference."""
        weights, depth = saved.weights, saved.details["depth"]
        branch: Adapted | CopiedBranch | None = None
        if adapter := load_adapter(weights):
            branch = Adapted(backbone.place(adapter), depth, adapted_head(backbone, weights))
        elif depth:
            branch = CopiedBranch.load(backbone, saved).for_inference()
        blend = weights["says"].tolist(), weights["sure"].item()
        return cls(backbone, saved.details["classes"], frozen_head(weights), branch, *blend)

    def answer(self, encoding: Encoding, rows: Tensor) -> list[Json]:
        """Return the label and its confidence for each of `rows`, [some] indices into the batch."""
        return answer_pairs(self.backbone, encoding, [(row, self) for row in rows.tolist()])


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
    return fit_head(ClassStatistics.load(weights, STATISTICS), backbone.feature_blocks)


@torch.inference_mode()
def answer_pairs(
    backbone: Backbone, encoding: Encoding, pairs: Sequence[tuple[int, Classifier]]
) -> list[Json]:
    """Answer each (row, expert) pair. The rows of all adapters of one depth share their passes."""
    indices_of = defaultdict(list)
    for index, (_, expert) in enumerate(pairs):
        indices_of[expert].append(index)
    logits: dict[int, Tensor] = {}
    unsure: dict[int | CopiedBranch, list[int]] = defaultdict(list)
    for expert, indices in indices_of.items():
        own = expert.head(encoding.features[[pairs[index][0] for index in indices]])
        logits.update(zip(indices, own, strict=True))
        if branch := expert.branch:
            is_unsure = (own.softmax(1).amax(1) <= expert.early_exit_threshold).tolist()
            passes = branch.depth if isinstance(branch, Adapted) else branch
            unsure[passes] += compress(indices, is_unsure)

    for batch in (batch for indices in unsure.values() for batch in batched(indices)):
        further = _branch_logits(backbone, encoding, [pairs[index] for index in batch])
        for index, branch_logits in zip(batch, further, strict=True):
            head_weight, branch_weight = pairs[index][1].logit_weights
            logits[index] = head_weight * logits[index] + branch_weight * branch_logits
    return [best_label(expert.classes, logits[index]) for index, (_, expert) in enumerate(pairs)]


def best_label(classes: Sequence[str], logits: Tensor) -> Json:
    """Make one input's answer from its [classes] logits."""
    confidences, indices = logits.softmax(0).topk(min(MAX_TOP_K, len(classes)))
    ranking = [(classes[i], c) for i, c in zip(indices.tolist(), confidences.tolist(), strict=True)]
    return {"label": ranking[0][0], "confidence": round(ranking[0][1], 4), "ranking": ranking}


def lower_activations(encoding: Encoding, rows: Sequence[int], depth: int) -> list[Tensor]:
    """Return what `Backbone.run` would for these rows and this depth, with no further pass."""
    states = (encoding.state[row][:-depth] for row in rows)
    return [torch.stack(layer) for layer in zip(*states, strict=True)]


def _branch_logits(
    backbone: Backbone, encoding: Encoding, pairs: Sequence[tuple[int, Classifier]]
) -> list[Tensor]:
    """Run one pass, for rows of one tuned copy or of adapters of one depth, grouped by expert."""
    rows, first = [row for row, _ in pairs], pairs[0][1].branch
    assert first
    if isinstance(first, CopiedBranch):
        point = [encoding.state[row][-1 - first.depth] for row in rows]
        return list(first([torch.stack(point)]).cpu())
    groups = [(cast(Adapted, e.branch), len([*own])) for e, own in groupby(e for _, e in pairs)]
    segments = [Segment(branch.adapter, count) for branch, count in groups]
    features = backbone.adapted_features(lower_activations(encoding, rows, first.depth), segments)
    parts = features.split([count for _, count in groups])
    return [row for (branch, _), x in zip(groups, parts, strict=True) for row in branch.head(x)]
