"""One task's images and features, on disk while it is being learned."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Self

import safetensors.torch
import torch
from filelock import FileLock
from torch import Tensor

from workloads.base import VALIDATION_ONLY, Advance, Sample, validation_mask
from workloads.batching import BATCH_SIZE, batched
from workloads.classification.adapters import Adapter, Segment
from workloads.classification.backbone import Backbone
from workloads.classification.folds import assign_folds, data_warnings
from workloads.classification.survey import sample_pixels
from workloads.rows import Rows


class TaskCache:
    """Reads the cache: pixels, features, labels and folds, with a row for each image.

    `training`, `validation` and `trainable` are [samples] masks. The last selects all but the
    user's own validation split: what the final statistics are made of.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        index = json.loads((folder / "index.json").read_text())
        self.classes: list[str] = index["classes"]
        self.notes: list[str] = index["notes"]
        self.labels = torch.tensor(index["labels"])
        self.folds = torch.tensor(index["folds"])
        self.validation = validation_mask(self.folds)
        self.training = ~self.validation
        self.trainable = self.folds != VALIDATION_ONLY
        self.pixels = Rows(folder / "pixels")
        self.gate_features = Rows(folder / "gate-features")
        self.branch_features = Rows(folder / "branch-features")

    @classmethod
    def write(
        cls,
        samples: Iterable[tuple[Sample, bool]],
        folder: Path,
        extract_all: Callable[[Iterable[Sequence[Sample]]], Iterator[dict[str, Tensor]]],
        advance: Advance,
    ) -> Self:
        """Write the cache of the samples from `training_samples`, and open it.

        `extract_all` maps `extract` over batches of samples, perhaps on other nodes.
        """
        names: list[str] = []
        files: list[str] = []
        validation_only: list[bool] = []
        digests = []

        def record_labels() -> Iterator[Sample]:
            for sample, is_validation in samples:
                names.append(sample.truth)
                files.append(sample.name)
                validation_only.append(is_validation)
                yield sample

        for extracted in extract_all(batched(record_labels())):
            for name, rows in extracted.items():
                Rows(folder / name).append(rows)
            pixels = extracted["pixels"].numpy()
            digests += [hashlib.sha256(image.tobytes()).digest() for image in pixels]
            advance(len(pixels))
        class_index = {name: index for index, name in enumerate(sorted(set(names)))}
        labels = [class_index[name] for name in names]
        folds = assign_folds(labels, digests, validation_only)
        notes = data_warnings(names, digests, folds, validation_only, files)
        index = {"classes": list(class_index), "labels": labels, "folds": folds, "notes": notes}
        (folder / "index.json").write_text(json.dumps(index))
        return cls(folder)

    def adapted_features(self, backbone: Backbone, adapter: Adapter) -> Rows:
        """Return each image's features under an adapter, computed on first use."""
        if not adapter:
            return self.gate_features
        digest = hashlib.sha256(safetensors.torch.save(adapter)).hexdigest()
        extract_batch = partial(features_under, backbone, backbone.place(adapter))
        return self.derived(f"features-{digest}", lambda rows: extract_batch(self.pixels[rows]))

    def derived(self, name: str, compute: Callable[[Tensor], Tensor]) -> Rows:
        """Return `compute(indices)` for all images, cached under `name` for all trials to share."""
        rows = Rows(self.folder / name)
        with FileLock(self.folder / f"{name}.lock"):
            for start in range(len(rows), len(self.labels), BATCH_SIZE):
                rows.append(compute(torch.arange(start, min(start + BATCH_SIZE, len(self.labels)))))
        return rows


def extract(backbone: Backbone, samples: Sequence[Sample]) -> dict[str, Tensor]:
    """Decode a batch and run the backbone on it. Return the tensors to cache, by file name."""
    pixels = torch.stack([sample_pixels(s, backbone.settings.image_size) for s in samples])
    activations = backbone.run(backbone.normalise(pixels))
    return {
        "pixels": pixels,
        "gate-features": backbone.gate_features(activations).cpu(),
        "branch-features": backbone.branch_features(activations[-1]).cpu(),
    }


def features_under(backbone: Backbone, adapter: Adapter, pixels: Tensor) -> Tensor:
    """Return the features of [batch, side, side, 3] pixels under one `place`d adapter."""
    images = backbone.normalise(pixels).to(backbone.dtype)
    return backbone.adapted_features([images], [Segment(adapter, len(pixels))])
