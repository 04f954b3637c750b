"""Trains a classification expert: a linear probe, then tuned branches if they validate better.

The linear probe, refitted on all the data, becomes the expert's head.
"""

import copy
import hashlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch

from workloads.base import VALIDATION_ONLY, Plan, SavedExpert, Trained, Trainer
from workloads.classification.backbone import Backbone
from workloads.classification.cache import TaskCache
from workloads.classification.depths import depth_of, depths_to_try
from workloads.classification.expert import Branch, Classifier
from workloads.classification.head import (
    LogisticRegression,
    Probe,
    ValidationResult,
    probe,
    scale,
    validate_logits,
)
from workloads.classification.tuning import Tuning

log = logging.getLogger(__name__)

MIN_GAIN = 0.01
"""The gain in validation score that justifies a deeper expert's extra disk space and time."""
CLEAR_GAIN = 0.05
"""A branch that beats the linear probe by this much is kept without trying a shallower one."""
BRANCH_WEIGHTS = (0.25, 0.5, 0.75, 1.0)
"""The weights to try for the branch's logits. The head's weight is 1 minus the branch's."""
EARLY_EXIT_THRESHOLD = 0.9
"""Above this confidence the branch seldom corrects the head, so it is not run."""


@dataclass(frozen=True)
class Candidate:
    """One model that the expert could be: the linear probe, alone or blended with a branch."""

    result: ValidationResult
    branch: Branch | None = None
    branch_weight: float = 0
    inherited: bool = False
    losses: dict[str, float] = field(default_factory=dict)


class Training:
    """Model selection for one expert: its depth, its initialisation and its logit weights."""

    def __init__(self, backbone: Backbone, cache: TaskCache, plan: Plan, trainer: Trainer) -> None:
        self._backbone, self._cache, self._plan = backbone, cache, plan
        self._fit, self._broadcast = trainer.fit, trainer.broadcast
        self._probe = probe(cache.gate_features, cache)
        self._explanation = [
            f"On {int(cache.validation.sum())} held-out images, a head on the frozen backbone "
            f"scores {self._probe.result}"
        ]

    def run(self) -> Trained:
        """Train the candidates, and return the best with an explanation of the choice."""
        plan = self._plan
        best = Candidate(self._probe.result)
        log.info("Linear probe: validation accuracy %s", best.result)
        depths = depths_to_try(plan, len(self._backbone), self._broadcast(best.result.accuracy))
        for tuned in reversed(list(self._deepest_first(depths))):
            must_have_branch = not (plan.is_automatic or best.branch)
            if must_have_branch or tuned.result.score > best.result.score + MIN_GAIN:
                best = tuned
        if self._backbone.settings.preset == "paper" and best.branch:
            self._explanation.append("The paper preset uses the tuned network alone")
        elif plan.is_automatic and not depths:
            self._explanation.append("That is too accurate to gain from fine-tuning")
        elif plan.is_automatic or len(depths) > 1:
            kept = f"depth {best.branch.depth}" if best.branch else "the head alone"
            self._explanation.append(f"By validation score, {kept} is kept")
        transfer = plan.transfer if best.inherited else "finetune" if best.branch else "head"
        log.info("Selected depth %d (%s)", best.branch.depth if best.branch else 0, transfer)
        reason = ". ".join(self._explanation) + "."
        score = best.result.score
        return Trained(self._save(best), best.inherited, transfer, reason, score, best.losses)

    def _deepest_first(self, depths: list[int]) -> Iterator[Candidate]:
        """Train a branch at each depth, stopping early if one clearly beats the linear probe."""
        for depth in sorted(depths, reverse=True):
            yield (tuned := self._tune(depth))
            if self._broadcast(tuned.result.score > self._probe.result.score + CLEAR_GAIN):
                return

    def _tune(self, depth: int) -> Candidate:
        """Train one branch, and find its best blend with the linear probe."""
        backbone, plan = self._backbone, self._plan
        parent, origin = self._choose_parent(depth)
        log.info("Tuning %d of %d blocks from %s", depth, len(backbone), origin)
        blocks = Branch.load(backbone, parent, depth).blocks if parent else backbone.top(depth)
        start = self._parent_probe if parent else self._backbone_probe
        branch = Branch(backbone, blocks, copy.deepcopy(start.head))
        teacher = (
            Branch.load(backbone, parent, depth) if parent and plan.transfer == "lwf" else None
        )
        tuning = Tuning(branch, self._cache, teacher, plan)
        losses = self._fit(tuning).losses

        branch_result = tuning.evaluate()
        scale(branch.head, 1 / branch_result.temperature)
        blends = {
            weight: validate_logits(
                self._probe.result.logits.lerp(branch_result.logits, weight), self._cache
            )
            for weight in ((1.0,) if backbone.settings.preset == "paper" else BRANCH_WEIGHTS)
        }
        weight = min(blends, key=lambda weight: blends[weight].log_loss)
        log.info(
            "Depth %d: validation accuracy %s, branch weight %g",
            depth,
            blends[weight],
            weight,
        )
        self._explanation.append(
            f"With {depth} of {len(backbone)} blocks tuned from {origin}, "
            f"the expert scores {blends[weight]}"
        )
        return Candidate(blends[weight], branch, weight, parent is not None, losses)

    def _choose_parent(self, depth: int) -> tuple[SavedExpert | None, str]:
        """Choose the parent to start from, or None for the backbone, and describe the choice."""
        parent = self._plan.parent
        if parent is None:
            return None, "the backbone"
        if depth_of(parent) == 0:
            return None, "the backbone (the related expert is only a head)"
        if depth_of(parent) > depth:
            return None, "the backbone (the related expert is deeper)"
        if self._plan.force_parent or self._broadcast(
            self._parent_probe.result.score >= self._backbone_probe.result.score
        ):
            return parent, "the parent"
        return None, "the backbone (a better start than the related expert)"

    @cached_property
    def _backbone_probe(self) -> Probe:
        return probe(self._cache.branch_features, self._cache)

    @cached_property
    def _parent_probe(self) -> Probe:
        assert self._plan.parent
        cache, branch = self._cache, Branch.load(self._backbone, self._plan.parent).for_inference()
        activations = cache.activations(self._backbone, branch.depth)
        digest = hashlib.sha256(branch.head.weight.cpu().numpy().tobytes()).hexdigest()
        features = cache.derived(
            f"features-{digest}", torch.no_grad()(lambda rows: branch.features(activations[rows]))
        )
        return probe(features, cache)

    def _save(self, best: Candidate) -> SavedExpert:
        """Refit the head on all folds, now that model selection is over, and build the expert."""
        cache, baseline, result = self._cache, self._probe, best.result
        regression = LogisticRegression(cache.gate_features, cache, cache.folds != VALIDATION_ONLY)
        head = regression.fit(baseline.penalty)
        scale(head, 1 / baseline.result.temperature)
        logit_weights = [
            weight / result.temperature for weight in (1 - best.branch_weight, best.branch_weight)
        ]
        threshold = 1 if self._backbone.settings.preset == "paper" else EARLY_EXIT_THRESHOLD
        expert = Classifier(cache.classes, head, best.branch, logit_weights, threshold)
        return expert.save(
            samples=len(cache.labels),
            validation_accuracy=result.accuracy,
            validation_interval=list(result.interval),
            validation_samples=int(cache.validation.sum()),
        )
