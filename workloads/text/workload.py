"""The text classification workload."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from workloads.base import Data, Demo, Encoding, Foundation, InputFile, Json, Sample, Weights
from workloads.classifier.workload import ClassifierWorkload
from workloads.text.backbone import GATES, TextBackbone, TextSettings, Tokenised
from workloads.text.demo import write_demo
from workloads.text.pretrained import TextOptions, fetch_encoder
from workloads.text.sources import TEXTS, read_inputs
from workloads.text.texts import TextSource, to_text


class Text(ClassifierWorkload):
    """Classifies texts."""

    reader = TEXTS
    window = 1024
    has_pictures = False
    takes_text = True
    layout_options = ("exclude", "as_class")
    stray_distance = 0.6
    backbone: TextBackbone

    def __init__(self, settings: Json, weights: Weights) -> None:
        super().__init__(TextBackbone(TextSettings.model_validate(settings), weights))

    @classmethod
    def found(cls, options: Mapping[str, Any]) -> Foundation:
        """Fetch the encoder."""
        settings, weights = fetch_encoder(TextOptions.parse(options))
        return Foundation(settings.model_dump(), weights, GATES)

    @staticmethod
    def demo(folder: Path) -> Demo:
        """Write three small tasks of short messages."""
        return write_demo(folder)

    @staticmethod
    def inputs(data: Data) -> Iterator[Sample]:
        """Yield the texts to predict."""
        return read_inputs(data)

    def prepare(self, loaded: TextSource) -> Tokenised:
        """Read and tokenise a text."""
        return self.backbone.tokenise(loaded)

    def encode(self, prepared: Sequence[Tokenised]) -> Encoding:
        """Run the encoder."""
        return self.backbone.encode(prepared)

    def describe(self, prepared: Tokenised) -> Json:
        """Give the text that was read, and say whether it was cut."""
        return {"text": prepared.text, "truncated": prepared.truncated}

    def to_file(self, loaded: TextSource) -> InputFile:
        """Return the whole text, in UTF-8."""
        return InputFile(to_text(loaded).encode(), ".txt")
