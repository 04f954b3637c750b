"""Changes an expert with none of its old samples. docs/method.md has the reasons."""

import logging
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import torch

from workloads.base import (
    Advance,
    ClassMapping,
    Data,
    Extension,
    GateData,
    Mapper,
    Plan,
    SavedExpert,
    Trained,
    Trainer,
)
from workloads.class_statistics import ClassStatistics
from workloads.classifier.adapters import Adapter, interpolate, load_adapter, save_adapter
from workloads.classifier.adapting import extension_tuning
from workloads.classifier.backbone import Backbone
from workloads.classifier.cache import ExtensionCache
from workloads.classifier.caching import cache_task
from workloads.classifier.depths import default_depth, depth_of
from workloads.classifier.drift import drift_rows, fit_drift
from workloads.classifier.expert import STATISTICS, Calibration, save_classifier
from workloads.classifier.head import ValidationResult, fit_head, hold_out
from workloads.classifier.reader import Reader
from workloads.classifier.training import (
    BRANCH_WEIGHTS,
    EARLY_EXIT_THRESHOLD,
    MIN_ERROR,
    best_blend,
)

log = logging.getLogger(__name__)

MIN_TUNING_SAMPLES = 32
"""An adapter is tuned only on this many training samples or more, of at least two classes."""
MAX_SOLVED_SAMPLES = 1024
"""More than this go through an adapter in a job, whose workers may have GPUs."""


@dataclass(frozen=True)
class ClassifierExtensions:
    """The `Extensions` of a classifier."""

    backbone: Backbone
    reader: Reader

    def cache(
        self, data: Data, extension: Extension, folder: Path, advance: Advance, mapper: Mapper
    ) -> GateData:
        """Cache the inputs and features of the samples that are new or corrected."""
        return cache_task(self.backbone, self.reader, data, folder, advance, mapper, extension)

    def relabel(
        self, expert: SavedExpert, mapping: ClassMapping, statistics: ClassStatistics
    ) -> SavedExpert:
        """Derive both heads again from the relabelled statistics. The adapter stays as it is."""
        old, branch = expert.weights, {}
        if adapter := load_adapter(old):
            adapted = ClassStatistics.load(old, STATISTICS).relabel(mapping)
            branch = save_adapter(adapter) | adapted.save(STATISTICS)
        head = fit_head(statistics, self.backbone.statistics)
        weights = save_classifier(head, branch, Calibration.load(old), old["sure"].item())
        return SavedExpert(weights, expert.details)


class _Space(NamedTuple):
    """The features of one adapter, or the frozen ones, with the old samples' statistics in them."""

    adapter: Adapter
    prior: ClassStatistics


class _Blend(NamedTuple):
    """The best mix of two heads on some held-out samples."""

    result: ValidationResult
    head: float
    """The factor on the frozen head's uncalibrated logits."""
    branch: float


class Extending:
    """Adds samples to an expert's statistics, and tunes its adapter if that validates."""

    def __init__(
        self, backbone: Backbone, cache: ExtensionCache, plan: Plan, trainer: Trainer
    ) -> None:
        assert plan.parent
        self._backbone, self._cache, self._plan, self._trainer = backbone, cache, plan, trainer
        self._old, self._frozen = plan.parent, _Space({}, cache.prior)
        added = float(cache.trainable.sum())
        self._share = added / (added + cache.prior.samples)
        """The new samples' share of all that the task has learned."""
        self._losses: dict[str, float] = {}

    def is_closed_form(self) -> bool:
        """Whether `run` will tune no adapter, nor pass many samples through one."""
        if depth_of(self._old) and len(self._cache.labels) > MAX_SOLVED_SAMPLES:
            return False
        return self._reason_not_to_tune(self._untuned[-1]) is not None

    @cached_property
    def _untuned(self) -> tuple[_Space, ValidationResult | None, _Blend | None]:
        """The old adapter's space, and how the frozen head and the blend do on the new samples."""
        cache, space, old = self._cache, self._frozen, self._old
        if adapter := load_adapter(old.weights):
            features = cache.adapted_features(self._backbone, adapter)
            statistics = ClassStatistics.load(old.weights, STATISTICS)
            space = _Space(adapter, cache.carry_over(statistics, features))
        frozen = self._hold_out(self._frozen, cache.folds)
        return space, frozen, self._blend(frozen, space, cache.folds)

    def run(self) -> Trained:
        """Return the extended expert, with an explanation of what happened to its adapter."""
        cache, depth, (space, frozen, blend) = self._cache, depth_of(self._old), self._untuned
        if not (why := self._reason_not_to_tune(blend)):
            tuned_depth = depth or default_depth(len(self._backbone))
            tuned, folds = self._tune(space, tuned_depth), cache.folds[cache.validation]
            held_out = self._hold_out(self._frozen, folds)
            before, after = (self._blend(held_out, each, folds) for each in (space, tuned))
            assert before
            assert after
            why = "With the adapter tuned on its last extension, the held-out score went from "
            why += f"{before.result} to {after.result}"
            if self._trainer.broadcast(after.result.score >= before.result.score):
                space, blend, depth = tuned, after, tuned_depth
            else:
                why, self._losses = f"{why}, so that is not kept", {}
        log.info(why)
        return self._finish(space, depth, self._calibration(frozen, blend), blend, why)

    def _reason_not_to_tune(self, blend: _Blend | None) -> str | None:
        labels = self._cache.labels[self._cache.training]
        if self._plan.depth == 0:
            return "Its last extension tuned no adapter, as asked"
        if not blend or len(labels) < MIN_TUNING_SAMPLES or len(labels.unique()) < 2:
            needed = f"{MIN_TUNING_SAMPLES} training {self._backbone.noun}s of two classes"
            return f"Its last extension tuned no adapter, which takes {needed}"
        if self._trainer.broadcast((error := 1 - blend.result.accuracy) <= MIN_ERROR):
            return f"It erred on {error:.1%} of its last extension, too little to gain from tuning"
        return None

    def _tune(self, start: _Space, depth: int) -> _Space:
        """Tune by LwF from the old expert, and move its adapter part of the way to the result."""
        backbone, cache = self._backbone, self._cache
        before = cache.adapted_features(backbone, start.adapter)
        statistics = start.prior.including(before, cache.labels, cache.training)
        branch, tuning = extension_tuning(backbone, cache, depth, self._old, statistics)
        self._losses = tuning.run(self._trainer).losses
        adapter = interpolate(start.adapter, branch.adapter(), self._share)
        after, rows = cache.adapted_features(backbone, adapter), drift_rows(len(cache.labels))
        return _Space(adapter, fit_drift(before[rows], after[rows])(start.prior))

    def _statistics(self, space: _Space, mask: torch.Tensor) -> ClassStatistics:
        features = self._cache.adapted_features(self._backbone, space.adapter)
        return space.prior.including(features, self._cache.labels, mask)

    def _hold_out(self, space: _Space, folds: torch.Tensor) -> ValidationResult | None:
        cache, settings = self._cache, self._backbone.statistics
        features = cache.adapted_features(self._backbone, space.adapter)
        return hold_out(partial(self._statistics, space), features, cache, settings, folds)

    def _blend(
        self, frozen: ValidationResult | None, space: _Space, folds: torch.Tensor
    ) -> _Blend | None:
        if not frozen:
            return None
        if not space.adapter or not (adapted := self._hold_out(space, folds)):
            return _Blend(frozen, 1 / frozen.temperature, 0)
        weight, result = best_blend(frozen.logits, adapted, (0, *BRANCH_WEIGHTS))
        head, branch = (1 - weight) / frozen.temperature, weight / adapted.temperature
        return _Blend(result, head / result.temperature, branch / result.temperature)

    def _calibration(self, frozen: ValidationResult | None, blend: _Blend | None) -> Calibration:
        """Average the old factors and those that suit the new samples, by the samples' shares."""
        old = Calibration.load(self._old.weights)
        if not frozen or not blend:
            return old
        scale, head, branch = torch.lerp(
            torch.tensor([old.head_scale, old.head_scale * old.head_weight, old.branch_weight]),
            torch.tensor([1 / frozen.temperature, blend.head, blend.branch]),
            self._share,
        ).tolist()
        return Calibration(scale, head / scale, branch)

    def _finish(
        self, space: _Space, depth: int, calibration: Calibration, blend: _Blend | None, why: str
    ) -> Trained:
        cache, branch = self._cache, {}
        frozen = self._statistics(self._frozen, cache.trainable)
        if space.adapter:
            statistics = self._statistics(space, cache.trainable)
            branch = save_adapter(space.adapter) | statistics.save(STATISTICS)
        head = fit_head(frozen, self._backbone.statistics)
        weights = save_classifier(head, branch, calibration, EARLY_EXIT_THRESHOLD if depth else 1)
        details = {"depth": depth, "classes": cache.classes, "samples": round(frozen.samples)}
        expert = SavedExpert(weights, details | (blend.result.details if blend else {}))
        score, transfer = blend.result.score if blend else 0, "lwf" if self._losses else "head"
        return Trained(expert, True, transfer, f"{why}.", score, self._losses)
