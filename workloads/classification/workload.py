"""The image classification workload."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from workloads.base import (
    Data,
    Demo,
    Encoding,
    Expert,
    Exportable,
    Foundation,
    InputFile,
    Json,
    Plan,
    Sample,
    SavedExpert,
    SearchSpace,
    Trained,
    Trainer,
    Weights,
)
from workloads.classification.backbone import (
    BackboneOptions,
    BackboneSettings,
    ImageBackbone,
    fetch_backbone,
)
from workloads.classification.copies import load_classifier
from workloads.classification.data.sources import IMAGES, read_inputs
from workloads.classification.demo import write_demo
from workloads.classification.export import exportable
from workloads.classification.heat_maps import evidence, overlay
from workloads.classification.paper import train_copy
from workloads.classifier.cache import TaskCache
from workloads.classifier.expert import Classifier
from workloads.classifier.workload import KNOWN_QUANTILE, ClassifierWorkload
from workloads.pictures import encode_png, to_base64
from workloads.reading.images import decoded_size, to_file, to_png
from workloads.settings import PAPER_GATES, GateSettings

MAX_WINDOW = 256
WINDOW_PIXELS = 64 * 224**2
"""Bounds a prediction batch, whose activations are all in memory: 170 MB by default."""


class Classification(ClassifierWorkload):
    """Classifies images."""

    reader = IMAGES
    explains = True
    layout_options = ("exclude", "as_class", "images")
    stray_distance = 0.4
    backbone: ImageBackbone

    def __init__(self, settings: Json, weights: Weights) -> None:
        super().__init__(ImageBackbone(BackboneSettings.model_validate(settings), weights))
        self.window = max(1, min(MAX_WINDOW, WINDOW_PIXELS // self.backbone.settings.image_size**2))
        self._is_paper = self.backbone.settings.preset == "paper"
        if self._is_paper:
            self.families = self.extensions = None

    @classmethod
    def found(cls, options: Mapping[str, Any]) -> Foundation:
        """Fetch the backbone, and choose the gates' settings for it."""
        settings, weights = fetch_backbone(BackboneOptions.parse(options))
        gates = PAPER_GATES
        if settings.preset != "paper":
            blocks = ImageBackbone(settings, weights).feature_blocks
            gates = GateSettings(
                feature_splits=blocks[-1:], feature_blocks=blocks, known_quantile=KNOWN_QUANTILE
            )
        return Foundation(settings.model_dump(mode="json", exclude_defaults=True), weights, gates)

    @staticmethod
    def demo(folder: Path) -> Demo:
        """Write three small tasks of shapes and digits."""
        return write_demo(folder)

    def solve(self, folder: Path, plan: Plan) -> Trained | None:
        """Under the paper preset, every expert is trained."""
        return None if self._is_paper else super().solve(folder, plan)

    def train(self, folder: Path, plan: Plan, trainer: Trainer) -> Trained:
        """Train an adapter or, under the paper preset, a whole copy of the network."""
        if not self._is_paper:
            return super().train(folder, plan, trainer)
        self.check(plan)
        return train_copy(self.backbone, TaskCache(folder), plan, trainer)

    def choices(self, parent: SavedExpert | None) -> SearchSpace:
        """Offer only the full depth under the paper preset."""
        space = super().choices(parent)
        return replace(space, depths=[len(self.backbone)]) if self._is_paper else space

    @staticmethod
    def inputs(data: Data) -> Iterator[Sample]:
        """Yield the images to predict."""
        return read_inputs(data)

    def prepare(self, loaded: Any) -> Tensor:
        """Decode and resize an image to [side, side, 3] uint8 pixels."""
        return self.backbone.prepare(loaded)

    def decoded_size(self, content: bytes) -> int:
        """Estimate the memory that decoding takes, from the image's header."""
        return decoded_size(content, self.backbone.settings.image_size)

    def encode(self, prepared: Sequence[Tensor]) -> Encoding:
        """Run the backbone. The state holds each image's activations after every block."""
        return self.backbone.encode(prepared)

    def explain(self, prepared: Tensor, expert: Expert, answer: Json) -> dict[str, str]:
        """Draw a heat map of the label's evidence over the resized image."""
        assert isinstance(expert, Classifier)
        heat = evidence(self.backbone, expert, prepared, answer["label"])
        return {"heat_map": to_base64(encode_png(overlay(prepared, heat)))}

    @staticmethod
    def exportable(settings: Json, weights: Weights, saved: SavedExpert) -> Exportable:
        """Join the backbone and one expert, with its adapter merged."""
        return exportable(BackboneSettings.model_validate(settings), weights, saved)

    def to_file(self, loaded: Any) -> InputFile:
        """Return the image's own file, or a PNG if it has none."""
        return to_file(loaded)

    def picture(self, prepared: Tensor) -> bytes:
        """Encode the resized image as a PNG."""
        return to_png(prepared)

    def expert(self, saved: SavedExpert) -> Classifier:
        """Load a classifier onto the shared backbone."""
        return load_classifier(self.backbone, saved)
