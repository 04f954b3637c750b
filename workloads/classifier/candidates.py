"""The models that an expert is chosen from, and the saved form of the one that is kept."""

from dataclasses import dataclass, field

from workloads.base import SavedExpert, Trained, Weights
from workloads.classifier.backbone import Backbone
from workloads.classifier.cache import TaskCache
from workloads.classifier.expert import Calibration, save_classifier
from workloads.classifier.head import (
    ValidationResult,
    cross_validate_head,
    fit_head,
    statistics_of,
    validate_head,
)


@dataclass(frozen=True)
class Candidate:
    """The head on the frozen features, alone or blended with a branch."""

    result: ValidationResult
    transfer: str = "head"
    depth: int = 0
    branch: Weights = field(default_factory=dict)
    """The branch's tensors, as they are stored."""
    logit_weights: tuple[float, float] = (1, 0)
    """Of the calibrated head's logits and of the branch's."""
    early_exit_threshold: float = 1
    inherited: bool = False
    losses: dict[str, float] = field(default_factory=dict)


class FrozenHead:
    """The head on the frozen features, which every expert has. It needs no gradient descent."""

    def __init__(self, backbone: Backbone, cache: TaskCache) -> None:
        self._cache, self._settings, self._noun = cache, backbone.statistics, backbone.noun
        self.result = validate_head(cache.gate_features, cache, self._settings)
        self.cross_validated = cross_validate_head(cache.gate_features, cache, self._settings)
        self.logits = (
            self.result.logits * self.result.temperature / self.cross_validated.temperature
        )
        """On the validation samples, calibrated as the saved head is."""

    def finish(self, best: Candidate, explanation: list[str]) -> Trained:
        """Fit the head to all the samples, now that selection is over, and build the expert."""
        cache, result = self._cache, best.result
        statistics = statistics_of(cache.gate_features, cache, self._settings, cache.trainable)
        head = fit_head(statistics, self._settings)
        calibration = Calibration(1 / self.cross_validated.temperature, *best.logit_weights)
        details = {"depth": best.depth, "classes": cache.classes, "samples": len(cache.labels)}
        details |= result.details
        weights = save_classifier(head, best.branch, calibration, best.early_exit_threshold)
        opening = (
            f"On {details['validation_samples']} held-out {self._noun}s, a head on the frozen "
            f"backbone scores {self.result}"
        )
        reason = ". ".join([opening, *explanation]) + "."
        expert = SavedExpert(weights, details)
        return Trained(expert, best.inherited, best.transfer, reason, result.score, best.losses)
