"""Other forms in which a task's images may arrive, and which its gate should still know."""

import io
from collections.abc import Callable, Iterable, Iterator

import torch
from PIL import Image
from torch import Tensor

from workloads.base import Form, Sample
from workloads.batching import BATCH_SIZE
from workloads.classification.backbone import Backbone
from workloads.reading.images import to_image, to_pixels

SAMPLES = 96


def _as_jpeg(image: Image.Image) -> bytes:
    """Barely a change to a photo, but a drawing's flat colours gain a texture."""
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


CHANGES: list[Callable[[Image.Image], Image.Image | bytes]] = [lambda i: i.convert("L"), _as_jpeg]


class OtherForms:
    """Changes a few of the first `count` samples as they pass. A second reading might reshuffle."""

    def __init__(self, backbone: Backbone, count: int) -> None:
        self._backbone = backbone
        order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
        self._wanted = set(order[:SAMPLES].tolist())
        self._changed: dict[int, Tensor] = {}

    def watch(self, samples: Iterable[tuple[Sample, bool]]) -> Iterator[tuple[Sample, bool]]:
        size = self._backbone.settings.image_size
        for row, (sample, validation_only) in enumerate(samples):
            if row in self._wanted and not validation_only:
                image = to_image(sample.load(), longest=4 * size)
                self._changed[row] = torch.stack([to_pixels(c(image), size) for c in CHANGES])
            yield sample, validation_only

    def forms(self) -> list[Form]:
        rows = torch.tensor(list(self._changed))
        by_change = torch.stack(list(self._changed.values()), 1)
        return [Form(rows, self._features(pixels)) for pixels in by_change]

    def _features(self, pixels: Tensor) -> Tensor:
        backbone = self._backbone
        passes = (backbone.run(backbone.normalise(batch)) for batch in pixels.split(BATCH_SIZE))
        return torch.cat([backbone.gate_features(activations).cpu() for activations in passes])
