"""Decides, on validation data, what form a new expert takes, and trains it."""

import copy
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch

from workloads.base import VALIDATION_ONLY, Plan, SavedExpert, Trained, Trainer
from workloads.classification.backbone import Backbone
from workloads.classification.cache import TaskCache
from workloads.classification.depths import depth_of, depths_to_try
from workloads.classification.expert import Branch, Classifier
from workloads.classification.head import Probe, Regression, Verdict, judge, probe, scale
from workloads.classification.tuning import Tuning

WORTHWHILE_GAIN = 0.01
"""In validation score. A deeper expert costs disk and time, so it has to earn its place."""
CLEAR_GAIN = 0.05
"""Over the head. A branch that gains so much is kept without trying a shallower one."""
BRANCH_SHARES = (0.25, 0.5, 0.75, 1.0)
"""Of an expert's logits. The head has the rest."""
SURE = 0.9
"""A head that is more confident than this is seldom bettered, so the branch is not run."""


@dataclass(frozen=True)
class Candidate:
    verdict: Verdict
    branch: Branch | None = None
    share: float = 0
    inherited: bool = False
    losses: dict[str, float] = field(default_factory=dict)


class Training:
    """The making of one expert."""

    def __init__(self, backbone: Backbone, cache: TaskCache, plan: Plan, trainer: Trainer) -> None:
        self._backbone, self._cache, self._plan = backbone, cache, plan
        self._fit, self._agree = trainer.fit, trainer.agree
        self._plain = probe(cache.gate_features, cache)
        self._story = [
            f"On {int(cache.validation.sum())} held-out images, a head on the frozen backbone "
            f"scores {self._plain.verdict}"
        ]

    def run(self) -> Trained:
        plan = self._plan
        best = Candidate(self._plain.verdict)
        depths = depths_to_try(plan, len(self._backbone), self._agree(best.verdict.accuracy))
        for tuned in reversed(list(self._deepest_first(depths))):
            required = not (plan.open or best.branch)
            if required or tuned.verdict.score > best.verdict.score + WORTHWHILE_GAIN:
                best = tuned
        if self._backbone.settings.preset == "paper" and best.branch:
            self._story.append("The paper preset uses the tuned network alone")
        elif plan.open and not depths:
            self._story.append("That leaves little to tune")
        elif plan.open or len(depths) > 1:
            kept = f"depth {best.branch.depth}" if best.branch else "the head alone"
            self._story.append(f"By accuracy and confidence, {kept} is kept")
        transfer = plan.transfer if best.inherited else "finetune" if best.branch else "head"
        reason = ". ".join(self._story) + "."
        score = best.verdict.score
        return Trained(self._save(best), best.inherited, transfer, reason, score, best.losses)

    def _deepest_first(self, depths: list[int]) -> Iterator[Candidate]:
        for depth in sorted(depths, reverse=True):
            yield (tuned := self._tune(depth))
            if self._agree(tuned.verdict.score > self._plain.verdict.score + CLEAR_GAIN):
                return

    def _tune(self, depth: int) -> Candidate:
        backbone, plan = self._backbone, self._plan
        parent, origin = self._start(depth)
        blocks = Branch.load(backbone, parent, depth).blocks if parent else backbone.top(depth)
        start = self._parents_probe if parent else self._backbones_probe
        branch = Branch(backbone, blocks, copy.deepcopy(start.head))
        teacher = (
            Branch.load(backbone, parent, depth) if parent and plan.transfer == "lwf" else None
        )
        tuning = Tuning(branch, self._cache, teacher, plan)
        losses = self._fit(tuning).losses

        own = tuning.verdict()
        scale(branch.head, 1 / own.temperature)
        blends = {
            share: judge(self._plain.verdict.logits.lerp(own.logits, share), self._cache)
            for share in ((1.0,) if backbone.settings.preset == "paper" else BRANCH_SHARES)
        }
        share = min(blends, key=lambda share: blends[share].log_loss)
        self._story.append(
            f"With {depth} of {len(backbone)} blocks tuned from {origin}, "
            f"the expert scores {blends[share]}"
        )
        return Candidate(blends[share], branch, share, parent is not None, losses)

    def _start(self, depth: int) -> tuple[SavedExpert | None, str]:
        """The parent if it fits, unless the backbone validates better; and words for the choice."""
        parent = self._plan.parent
        if parent is None:
            return None, "the backbone"
        if depth_of(parent) == 0:
            return None, "the backbone (the related expert is only a head)"
        if depth_of(parent) > depth:
            return None, "the backbone (the related expert is deeper)"
        if self._plan.insist or self._agree(
            self._parents_probe.verdict.score >= self._backbones_probe.verdict.score
        ):
            return parent, "the parent"
        return None, "the backbone (a better start than the related expert)"

    @cached_property
    def _backbones_probe(self) -> Probe:
        return probe(self._cache.branch_features, self._cache)

    @cached_property
    def _parents_probe(self) -> Probe:
        assert self._plan.parent
        cache, branch = self._cache, Branch.load(self._backbone, self._plan.parent).for_inference()
        activations = cache.activations(self._backbone, branch.depth)
        owner = hashlib.sha256(branch.head.weight.cpu().numpy().tobytes()).hexdigest()
        features = cache.derived(
            f"features-{owner}", torch.no_grad()(lambda rows: branch.features(activations[rows]))
        )
        return probe(features, cache)

    def _save(self, best: Candidate) -> SavedExpert:
        """The choices are made, so the head may now learn from the held-out fold too."""
        cache, plain, verdict = self._cache, self._plain, best.verdict
        regression = Regression(cache.gate_features, cache, cache.folds != VALIDATION_ONLY)
        head = regression.fit(plain.penalty)
        scale(head, 1 / plain.verdict.temperature)
        says = [share / verdict.temperature for share in (1 - best.share, best.share)]
        sure = 1 if self._backbone.settings.preset == "paper" else SURE
        expert = Classifier(cache.classes, head, best.branch, says, sure)
        return expert.save(
            samples=len(cache.labels),
            validation_accuracy=verdict.accuracy,
            validation_interval=list(verdict.interval),
            validation_samples=int(cache.validation.sum()),
        )
