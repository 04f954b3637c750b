"""The image classification workload."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from workloads.base import (
    Advance,
    Data,
    Demo,
    Encoding,
    Expert,
    Foundation,
    GateData,
    InputFile,
    Json,
    Mapper,
    Outcome,
    Plan,
    Sample,
    SavedExpert,
    SearchSpace,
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
from workloads.classification.cache import ExtensionCache, TaskCache
from workloads.classification.caching import cache_task
from workloads.classification.data.sources import read_inputs, read_split
from workloads.classification.demo import write_demo
from workloads.classification.depths import check_depth, depth_of, searched_depths
from workloads.classification.expert import Classifier, answer_pairs
from workloads.classification.extending import ClassifierExtensions, Extending
from workloads.classification.family import AdapterFamilies
from workloads.classification.paper import train_copy
from workloads.classification.survey import survey
from workloads.classification.training import Training
from workloads.errors import ExpertGateError
from workloads.reading.images import decoded_size, to_file, to_pixels, to_png
from workloads.settings import PAPER_GATES, GateSettings
from workloads.spelling import command, option

KNOWN_QUANTILE = 0.97
MAX_WINDOW = 256
WINDOW_PIXELS = 64 * 224**2
"""Bounds a prediction batch, whose activations are all in memory: 170 MB by default."""


class Classification(Workload):
    """Classifies images, with one frozen backbone for all tasks and an expert for each."""

    answer_key = "label"
    has_pictures = False
    layout_options = ("exclude", "as_class", "images")
    stray_distance = 0.4

    def __init__(self, settings: Json, weights: Weights) -> None:
        self.backbone = Backbone(BackboneSettings.model_validate(settings), weights)
        self.window = max(1, min(MAX_WINDOW, WINDOW_PIXELS // self.backbone.settings.image_size**2))
        self._is_paper = self.backbone.settings.preset == "paper"
        self.families = None if self._is_paper else AdapterFamilies(self.backbone)
        self.extensions = None if self._is_paper else ClassifierExtensions(self.backbone)

    @classmethod
    def found(cls, options: Mapping[str, Any]) -> Foundation:
        """Fetch the backbone, and choose the gates' settings for it."""
        settings, weights = fetch_backbone(BackboneOptions.parse(options))
        gates = PAPER_GATES
        if settings.preset != "paper":
            blocks = Backbone(settings, weights).feature_blocks
            gates = GateSettings(
                feature_splits=blocks[-1:], feature_blocks=blocks, known_quantile=KNOWN_QUANTILE
            )
        return Foundation(settings.model_dump(mode="json", exclude_defaults=True), weights, gates)

    @staticmethod
    def demo(folder: Path) -> Demo:
        """Write three small tasks of shapes and digits."""
        return write_demo(folder)

    @staticmethod
    def survey(data: Data, advance: Advance) -> Survey:
        """Decode every training image, and check the classes."""
        return survey(data, advance)

    def cache(self, data: Data, folder: Path, advance: Advance, mapper: Mapper) -> GateData:
        """Cache each image's pixels and features, and return the gate's training data."""
        return cache_task(self.backbone, data, folder, advance, mapper)

    def check(self, plan: Plan) -> None:
        """Refuse workload options, and any depth that cannot be trained."""
        if plan.options:
            raise ExpertGateError(
                f"Classification has no options of its own. Leave out {option('options')}.",
                "invalid_option",
            )
        check_depth(plan, len(self.backbone))

    def train(self, folder: Path, plan: Plan, trainer: Trainer) -> Trained:
        """Train an adapter or, under the paper preset, a whole copy of the network."""
        self.check(plan)
        if ExtensionCache.exists(folder):
            return Extending(self.backbone, ExtensionCache(folder), plan, trainer).run()
        if self._is_paper:
            return train_copy(self.backbone, TaskCache(folder), plan, trainer)
        return Training(self.backbone, TaskCache(folder, plan.mislabelled), plan, trainer).run()

    def choices(self, parent: SavedExpert | None) -> SearchSpace:
        """Return the depths to search, and the least that can inherit from the parent."""
        blocks = len(self.backbone)
        depths = [blocks] if self._is_paper else searched_depths(blocks)
        return SearchSpace(depths, depth_of(parent) or None)

    @staticmethod
    def inputs(data: Data) -> Iterator[Sample]:
        """Yield the images to predict."""
        return read_inputs(data)

    def tests(self, data: Data, details: Json) -> Iterator[Sample]:
        """Yield the test images, and refuse any of a class that the task never learned."""
        classes = set(details["classes"])
        for sample in read_split(data, "test"):
            if sample.truth is not None and sample.truth not in classes:
                listing = command("tasks", as_json=True)
                raise ExpertGateError(
                    f"{sample.name} is of the class {sample.truth!r}, which this task never "
                    f"learned. Check its spelling against the classes in {listing}, or remove it."
                )
            yield sample

    def prepare(self, loaded: Any) -> Tensor:
        """Decode and resize an image to [side, side, 3] uint8 pixels."""
        return to_pixels(loaded, self.backbone.settings.image_size)

    def decoded_size(self, content: bytes) -> int:
        """Estimate the memory that decoding takes, from the image's header."""
        return decoded_size(content, self.backbone.settings.image_size)

    def encode(self, prepared: Sequence[Tensor]) -> Encoding:
        """Run the backbone. The state holds each image's activations after every block."""
        features, state = [], []
        for batch in batched(prepared):
            activations = self.backbone.run(self.backbone.normalise(torch.stack(batch)))
            features.append(self.backbone.gate_features(activations))
            state += list(zip(*activations, strict=True))
        return Encoding(torch.cat(features).cpu(), state)

    def to_file(self, loaded: Any) -> InputFile:
        """Return the image's own file, or a PNG if it has none."""
        return to_file(loaded)

    def picture(self, prepared: Tensor) -> bytes:
        """Encode the resized image as a PNG."""
        return to_png(prepared)

    def expert(self, saved: SavedExpert) -> Classifier:
        """Load a classifier onto the shared backbone."""
        return Classifier.load(self.backbone, saved)

    def answer_batch(self, encoding: Encoding, pairs: Sequence[tuple[int, Expert]]) -> list[Json]:
        """Run the rows of different experts through their adapters in shared passes."""
        return answer_pairs(self.backbone, encoding, cast(Sequence[tuple[int, Classifier]], pairs))

    def measure(self, outcome: Outcome) -> dict[str, float]:
        """Score the label as routed, given the true task, and counting a rejection as wrong."""
        correct = outcome.right_task and outcome.answer["label"] == outcome.truth
        return {
            "accuracy": correct,
            "oracle_accuracy": outcome.oracle["label"] == outcome.truth,
            "label_accuracy": outcome.answer["label"] == outcome.truth,
            "answered_accuracy": correct and outcome.known,
        }
