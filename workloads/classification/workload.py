"""Image classification, as the orchestrator sees it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workloads.base import (
    Advance,
    Choices,
    Data,
    Demo,
    Encoding,
    Foundation,
    GateData,
    Json,
    Mapper,
    Outcome,
    Plan,
    Sample,
    SavedExpert,
    Survey,
    Trained,
    Trainer,
    Weights,
    Workload,
)
from workloads.batching import batched
from workloads.classification.backbone import (
    Backbone,
    BackboneOptions,
    BackboneSettings,
    fetch_backbone,
)
from workloads.classification.cache import TaskCache, extract
from workloads.classification.data.sources import read_inputs, read_split
from workloads.classification.demo import write_demo
from workloads.classification.depths import check_depth, depth_of, searched_depths
from workloads.classification.expert import Classifier
from workloads.classification.forms import OtherForms
from workloads.classification.survey import survey, training_samples
from workloads.classification.training import Training
from workloads.errors import ExpertGateError
from workloads.reading.images import decoded_size, to_pixels, to_png
from workloads.settings import PAPER_GATES, GateSettings

MAX_WINDOW = 256
WINDOW_PIXELS = 64 * 224**2
"""A window's activations are all in memory at once: 170 MB for the default backbone."""


class Classification(Workload):
    answer_key = "label"
    draws = False
    layout_options = ("exclude", "as_class", "images")

    def __init__(self, settings: Json, weights: Weights) -> None:
        self.backbone = Backbone(BackboneSettings.model_validate(settings), weights)
        self.window = max(1, min(MAX_WINDOW, WINDOW_PIXELS // self.backbone.settings.image_size**2))

    @classmethod
    def found(cls, options: Mapping[str, Any]) -> Foundation:
        settings, weights = fetch_backbone(BackboneOptions.parse(options))
        gates = PAPER_GATES
        if settings.preset != "paper":
            gates = GateSettings(joints=(Backbone(settings, weights).content_width(),))
        return Foundation(settings.model_dump(mode="json", exclude_defaults=True), weights, gates)

    @staticmethod
    def demo(folder: Path) -> Demo:
        return write_demo(folder)

    @staticmethod
    def survey(data: Data, advance: Advance) -> Survey:
        return survey(data, advance)

    def cache(self, data: Data, folder: Path, advance: Advance, mapper: Mapper) -> GateData:
        others = OtherForms(self.backbone, sum(1 for _ in read_split(data, "train")))
        extract_all = partial(mapper, lambda workload, batch: extract(workload.backbone, batch))
        cache = TaskCache.write(others.watch(training_samples(data)), folder, extract_all, advance)
        return GateData(cache.gate_features, cache.labels, cache.folds, others.forms(), cache.notes)

    def check(self, plan: Plan) -> None:
        if plan.options:
            raise ExpertGateError("Classification has no options to --set. Leave it out.")
        check_depth(plan, len(self.backbone))

    def train(self, folder: Path, plan: Plan, trainer: Trainer) -> Trained:
        if self.backbone.settings.preset == "paper" and plan.depth is None:
            plan = replace(plan, depth=len(self.backbone))
        self.check(plan)
        return Training(self.backbone, TaskCache(folder), plan, trainer).run()

    def choices(self, parent: SavedExpert | None) -> Choices:
        blocks = len(self.backbone)
        depths = [blocks] if self.backbone.settings.preset == "paper" else searched_depths(blocks)
        return Choices(depths, depth_of(parent) or None)

    @staticmethod
    def inputs(data: Data) -> Iterator[Sample]:
        return read_inputs(data)

    def tests(self, data: Data, details: Json) -> Iterator[Sample]:
        classes = set(details["classes"])
        for sample in read_split(data, "test"):
            if sample.truth is not None and sample.truth not in classes:
                raise ExpertGateError(
                    f"{sample.name} is of the class {sample.truth!r}, which this task never "
                    "learned. Check its spelling against `expertgate tasks --json`, or remove it."
                )
            yield sample

    def prepare(self, loaded: Any) -> Tensor:
        return to_pixels(loaded, self.backbone.settings.image_size)

    def decoded_size(self, content: bytes) -> int:
        return decoded_size(content, self.backbone.settings.image_size)

    def encode(self, prepared: Sequence[Tensor]) -> Encoding:
        """The state holds, for each image, its activations at every joint."""
        features, state = [], []
        for batch in batched(prepared):
            activations = self.backbone.run(self.backbone.normalise(torch.stack(batch)))
            features.append(self.backbone.gate_features(activations))
            state += list(zip(*activations, strict=True))
        return Encoding(torch.cat(features).cpu(), state)

    def picture(self, prepared: Tensor) -> bytes:
        return to_png(prepared)

    def expert(self, saved: SavedExpert) -> Classifier:
        return Classifier.load(self.backbone, saved)

    def measure(self, outcome: Outcome) -> dict[str, float]:
        right = outcome.right_task and outcome.answer["label"] == outcome.truth
        return {
            "accuracy": right,
            "oracle_accuracy": outcome.oracle["label"] == outcome.truth,
            "answered_accuracy": right and outcome.known,
        }
