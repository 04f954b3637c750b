"""Trains an expert: a head on the frozen features, and an adapter if that errs."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from torch import Tensor

from workloads.base import Plan, Trained, Trainer
from workloads.classifier.adapters import Adapter, load_adapter, save_adapter
from workloads.classifier.adapting import (
    expert_schedule,
    expert_tuning,
    family_tuning,
    teacher_branch,
)
from workloads.classifier.backbone import Backbone
from workloads.classifier.branches import AdapterBranch
from workloads.classifier.cache import TaskCache
from workloads.classifier.candidates import Candidate, FrozenHead
from workloads.classifier.depths import default_depth, depth_of
from workloads.classifier.expert import STATISTICS
from workloads.classifier.head import (
    ValidationResult,
    cross_validate_head,
    measure,
    statistics_of,
    validate_head,
)
from workloads.classifier.tuning import Teacher

log = logging.getLogger(__name__)

MIN_ERROR = 0.03
"""The frozen head's error above which an adapter is worth having."""
MIN_ERROR_IN_FAMILY = 0.07
"""The error of its family's adapter above which a task trains one of its own as well."""
BRANCH_WEIGHTS = (0.25, 0.5, 0.75, 1.0)
"""The weights to try for the adapter's logits. The head's weight is 1 minus that."""
USUAL_BRANCH_WEIGHT = 0.75
EARLY_EXIT_THRESHOLD = 0.8
"""Above this confidence the adapter seldom corrects the head, so it is not run."""


class Training:
    """Model selection for one expert: whether it has an adapter, and what that starts from."""

    def __init__(self, backbone: Backbone, cache: TaskCache, plan: Plan, trainer: Trainer) -> None:
        self._backbone, self._cache, self._plan = backbone, cache, plan
        self._trainer, self._broadcast = trainer, trainer.broadcast
        self._explanation: list[str] = []

    @cached_property
    def _frozen(self) -> FrozenHead:
        return FrozenHead(self._backbone, self._cache)

    @property
    def _noise(self) -> float:
        """Validation scores that differ by less than one sample's worth count as equal."""
        return 1 / self._frozen.result.effective_samples

    @property
    def _error(self) -> float:
        return 1 - self._frozen.cross_validated.accuracy

    def is_closed_form(self) -> bool:
        """Whether `run` will tune no adapter."""
        if (plan := self._plan).family:
            return False
        return plan.depth == 0 or (plan.is_automatic and self._error <= MIN_ERROR)

    def run(self) -> Trained:
        """Train the candidates, and return the best with an explanation of the choice."""
        plan, best, update = self._plan, Candidate(self._frozen.result), {}
        log.info("Frozen head: validation accuracy %s", best.result)
        if left_out := int(self._cache.mislabelled.sum()):
            self._explanation.append(
                f"Tuning and validation leave out {left_out} {self._backbone.noun}s "
                "whose labels look wrong"
            )
        errs = self._broadcast((error := self._error) > MIN_ERROR)
        if plan.is_automatic:
            verdict = "enough to try an adapter" if errs else "too little to gain from an adapter"
            self._explanation.append(f"In cross-validation it errs on {error:.1%}, {verdict}")
        if plan.family:
            branch, tuning = family_tuning(
                self._backbone, self._cache, load_adapter(plan.family.weights)
            )
            losses, update = tuning.run(self._trainer).losses, branch.adapter()
            if errs and plan.is_automatic:
                shared = self._blend(branch, losses, "its family's adapter")
                best = self._better(best, shared)
                errs = self._broadcast(1 - best.result.accuracy + self._noise > MIN_ERROR_IN_FAMILY)
                if errs:
                    self._explanation.append(
                        f"That does not show an error under {MIN_ERROR_IN_FAMILY:.0%}"
                    )

        if plan.depth != 0 and (errs or not plan.is_automatic):
            own = self._tune_own_adapter()
            best = self._better(best, own) if plan.is_automatic else own
        log.info("Selected depth %d (%s)", best.depth, best.transfer)
        return replace(self._frozen.finish(best, self._explanation), family_update=update)

    def _better(self, simpler: Candidate, adapted: Candidate) -> Candidate:
        """An adapter is small and can seed later tasks, so only a clearly worse one is dropped."""
        if self._broadcast(adapted.result.score >= simpler.result.score - self._noise):
            return adapted
        self._explanation.append("That validates worse, and is not kept")
        return simpler

    def _tune_own_adapter(self) -> Candidate:
        plan = self._plan
        depth = plan.depth or max(default_depth(len(self._backbone)), depth_of(plan.parent))
        start, origin = self._choose_start(depth)
        log.info("Adapting %d of %d blocks from %s", depth, len(self._backbone), origin)
        teacher = None
        if start and plan.parent and plan.transfer == "lwf":
            teacher = Teacher(teacher_branch(self._backbone, plan.parent, depth), plan.distillation)
        schedule = expert_schedule(self._backbone, plan.lr_scale)
        branch, tuning = expert_tuning(self._backbone, self._cache, depth, start, schedule, teacher)
        tuned = self._blend(branch, tuning.run(self._trainer).losses, origin)
        return replace(tuned, inherited=bool(start), transfer="lwf" if teacher else "finetune")

    def _choose_start(self, depth: int) -> tuple[Adapter, str]:
        """Choose the parent's adapter or an empty one, and describe the choice."""
        backbone, cache, parent = self._backbone, self._cache, self._plan.parent
        if parent is None:
            return {}, "the backbone"
        if depth_of(parent) == 0:
            return {}, "the backbone (the related expert is only a head)"
        if depth_of(parent) > depth:
            return {}, "the backbone (the related expert is deeper)"
        adapter = backbone.adapter_of(parent)
        if not self._plan.force_parent:
            features = cache.adapted_features(backbone, adapter)
            inherited = cross_validate_head(features, cache, backbone.statistics)
            bar = self._frozen.cross_validated.score - 1 / inherited.effective_samples
            if self._broadcast(inherited.score < bar):
                return {}, "the backbone (a better start than the related expert)"
        return adapter, "the parent"

    def _blend(self, branch: AdapterBranch, losses: dict[str, float], origin: str) -> Candidate:
        """Give a tuned adapter a head from its statistics, and blend it with the frozen head."""
        backbone, cache, adapter = self._backbone, self._cache, branch.adapter()
        features = cache.adapted_features(backbone, adapter)
        adapted = validate_head(features, cache, backbone.statistics)
        weight, result = best_blend(self._frozen.logits, adapted, BRANCH_WEIGHTS)
        log.info("Adapter: validation accuracy %s, branch weight %g", result, weight)
        self._explanation.append(
            f"With {branch.depth} of {len(backbone)} blocks adapted from {origin}, "
            f"it scores {result}"
        )
        statistics = statistics_of(features, cache, backbone.statistics, cache.trainable)
        return Candidate(
            result,
            transfer="finetune",
            depth=branch.depth,
            branch=save_adapter(adapter) | statistics.save(STATISTICS),
            logit_weights=(
                (1 - weight) / result.temperature,
                weight / (adapted.temperature * result.temperature),
            ),
            early_exit_threshold=EARLY_EXIT_THRESHOLD,
            losses=losses,
        )


def best_blend(
    frozen_logits: Tensor, adapted: ValidationResult, weights: Sequence[float]
) -> tuple[float, ValidationResult]:
    """Choose the weight of an adapter's logits. Only a clear gain moves it from the usual one."""
    blends = {w: measure(frozen_logits.lerp(adapted.logits, w), adapted.labels) for w in weights}
    noise = 1 / adapted.effective_samples
    best = max(blends, key=lambda w: blends[w].score - 2 * noise * abs(w - USUAL_BRANCH_WEIGHT))
    return best, blends[best]
