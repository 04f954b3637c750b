"""Other forms in which a task's images may arrive, and which its gate should still know."""

import io
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image

from workloads.base import VALIDATION_ONLY, Form
from workloads.batching import batched
from workloads.classification.backbone import Backbone
from workloads.classification.cache import TaskCache
from workloads.classification.images import to_image, to_pixels
from workloads.classification.survey import training_samples

SAMPLES = 96


def _as_jpeg(image: Image.Image) -> bytes:
    """Barely a change to a photo, but a drawing's flat colours gain a texture."""
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


CHANGES: list[Callable[[Image.Image], Image.Image | bytes]] = [lambda i: i.convert("L"), _as_jpeg]


def other_forms(data: Any, cache: TaskCache, backbone: Backbone) -> list[Form]:
    fitted = (cache.folds != VALIDATION_ONLY).nonzero()[:, 0]
    order = torch.randperm(len(fitted), generator=torch.Generator().manual_seed(0))
    rows = fitted[order[:SAMPLES]].sort().values
    wanted, size = set(rows.tolist()), backbone.settings.image_size
    images = (
        to_image(sample.load(), longest=4 * size)
        for row, (sample, _) in enumerate(training_samples(data))
        if row in wanted
    )
    features: list[list[torch.Tensor]] = [[] for _ in CHANGES]
    for batch in batched(images):
        for change, found in zip(CHANGES, features, strict=True):
            pixels = torch.stack([to_pixels(change(image), size) for image in batch])
            found.append(backbone.gate_features(backbone.run(backbone.normalise(pixels))).cpu())
    return [Form(rows, torch.cat(found)) for found in features]
