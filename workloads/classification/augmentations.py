"""Augmentations that a task's gate should tolerate: greyscale, and JPEG compression."""

import io
from collections.abc import Callable, Iterable, Iterator

import torch
from PIL import Image
from torch import Tensor

from workloads.base import Augmentation, Sample
from workloads.batching import BATCH_SIZE
from workloads.classification.backbone import Backbone
from workloads.reading.images import to_image, to_pixels

SAMPLES = 96


def _as_jpeg(image: Image.Image) -> bytes:
    """Compress as JPEG. It barely changes a photo, but adds texture to a drawing's flat colours."""
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


TRANSFORMS: list[Callable[[Image.Image], Image.Image | bytes]] = [
    lambda i: i.convert("L"),
    _as_jpeg,
]


class AugmentationSampler:
    """Augments a random subset of the first `count` samples as they stream past.

    It shares the caching pass, because a second pass over the data might come in another order.
    """

    def __init__(self, backbone: Backbone, count: int) -> None:
        self._backbone = backbone
        order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
        self._chosen = set(order[:SAMPLES].tolist())
        self._augmented: dict[int, Tensor] = {}

    def observe(self, samples: Iterable[tuple[Sample, bool]]) -> Iterator[tuple[Sample, bool]]:
        """Yield the samples unchanged, keeping augmented copies of the chosen ones."""
        size = self._backbone.settings.image_size
        for row, (sample, validation_only) in enumerate(samples):
            if row in self._chosen and not validation_only:
                image = to_image(sample.load(), longest=4 * size)
                self._augmented[row] = torch.stack([to_pixels(f(image), size) for f in TRANSFORMS])
            yield sample, validation_only

    def augmentations(self) -> list[Augmentation]:
        """Return the gate features of the copies, for each transform. Call it after `observe`."""
        rows = torch.tensor(list(self._augmented))
        by_transform = torch.stack(list(self._augmented.values()), 1)
        return [Augmentation(rows, self._features(pixels)) for pixels in by_transform]

    def _features(self, pixels: Tensor) -> Tensor:
        backbone = self._backbone
        outputs = (backbone.run(backbone.normalise(batch)) for batch in pixels.split(BATCH_SIZE))
        return torch.cat([backbone.gate_features(activations).cpu() for activations in outputs])
