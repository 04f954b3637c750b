"""One task's inputs and features, on disk while it is being learned."""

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

from workloads.base import (
    VALIDATION_ONLY,
    Advance,
    ClassMapping,
    Extension,
    Sample,
    validation_mask,
)
from workloads.batching import BATCH_SIZE, batched
from workloads.class_statistics import ClassStatistics
from workloads.classifier.adapters import Adapter
from workloads.classifier.backbone import Backbone
from workloads.classifier.folds import (
    assign_folds,
    check_validation_fold,
    data_warnings,
    unvalidated_classes,
)
from workloads.loading import decode_or_raise
from workloads.rows import Rows

EXTENSION_FILE = "extension.safetensors"


class TaskCache:
    """Reads the cache: inputs, features, labels and folds, with a row for each sample.

    `training`, `validation` and `trainable` are [samples] masks. The last selects all but the
    user's own validation split: what the final statistics are made of. Only that has
    the `mislabelled` samples, since statistics can be corrected later.
    """

    def __init__(self, folder: Path, mislabelled: Sequence[int] = ()) -> None:
        self.folder = folder
        index = json.loads((folder / "index.json").read_text())
        self.classes: list[str] = index["classes"]
        self.notes: list[str] = index["notes"]
        self.labels = torch.tensor(index["labels"])
        self.folds = torch.tensor(index["folds"])
        self.trainable, validation = self.folds != VALIDATION_ONLY, validation_mask(self.folds)
        self.mislabelled = torch.zeros_like(validation)
        self.mislabelled[list(mislabelled)] = True
        self.mislabelled &= self.trainable & (validation & ~self.mislabelled).any()
        self.validation = validation & ~self.mislabelled
        self.training = ~validation & ~self.mislabelled
        self.inputs = Rows(folder / "inputs")
        self.gate_features = Rows(folder / "gate-features")

    @classmethod
    def write(
        cls,
        backbone: Backbone,
        samples: Iterable[tuple[Sample, bool]],
        folder: Path,
        extract_all: Callable[[Iterable[Sequence[Sample]]], Iterator[dict[str, Tensor]]],
        advance: Advance,
        classes: Sequence[str] = (),
    ) -> Self:
        """Write the cache of the samples from `training_samples`, and open it.

        `extract_all` maps `extract` over batches of samples, perhaps on other nodes. `classes` are
        given for an extension, whose samples need not cover them.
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

        for extracted in extract_all(batched(record_labels(), backbone.batch_size)):
            for name, rows in extracted.items():
                Rows(folder / name).append(rows)
            inputs = extracted["inputs"].numpy()
            digests += [hashlib.sha256(row.tobytes()).digest() for row in inputs]
            advance(len(inputs))
        class_index = {name: index for index, name in enumerate(classes or sorted(set(names)))}
        labels = [class_index[name] for name in names]
        folds = assign_folds(labels, digests, validation_only)
        notes = data_warnings(backbone.noun, names, digests, folds, validation_only, files)
        if not classes:
            check_validation_fold(backbone.noun, folds)
            notes += unvalidated_classes(backbone.noun, names, folds)
        index = {"classes": list(class_index), "labels": labels, "folds": folds, "notes": notes}
        (folder / "index.json").write_text(json.dumps(index))
        return cls(folder)

    def adapted_features(self, backbone: Backbone, adapter: Adapter) -> Rows:
        """Return each sample's features under an adapter, computed on first use."""
        if not adapter:
            return self.gate_features
        digest = hashlib.sha256(safetensors.torch.save(adapter)).hexdigest()
        features = partial(backbone.features, adapter=backbone.place(adapter))
        return self.derived(f"features-{digest}", features, backbone.batch_size)

    def derived(
        self, name: str, compute: Callable[[Tensor], Tensor], batch: int = BATCH_SIZE
    ) -> Rows:
        """Return `compute(inputs)` for all samples, cached under `name` for all trials to share."""
        rows = Rows(self.folder / name)
        with FileLock(self.folder / f"{name}.lock"):
            for start in range(len(rows), len(self.labels), batch):
                indices = torch.arange(start, min(start + batch, len(self.labels)))
                rows.append(compute(self.inputs[indices]))
        return rows


def extract(backbone: Backbone, samples: Sequence[Sample]) -> dict[str, Tensor]:
    """Read a batch and run the backbone on it. Return the tensors to cache, by file name."""
    batch = torch.stack(decode_or_raise(backbone.prepare, samples))
    return {"inputs": batch, "gate-features": backbone.features(batch)}


class ExtensionCache(TaskCache):
    """The cache of an extension: the new samples, and how they change what was learned before."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        saved = safetensors.torch.load_file(folder / EXTENSION_FILE)
        self._mapping = ClassMapping(self.classes, saved["targets"].tolist())
        self._retracted_rows, self._retracted_labels = saved["retracted"].T
        self.prior = self.carry_over(ClassStatistics.load(saved), self.gate_features)
        """The statistics of the old samples that stay, in the frozen features."""

    @staticmethod
    def exists(folder: Path) -> bool:
        """Whether a task's cache is that of an extension."""
        return (folder / EXTENSION_FILE).exists()

    @classmethod
    def of(cls, cache: TaskCache, extension: Extension, fingerprints: Sequence[int]) -> Self:
        """Add an extension to the cache of its samples, which have these fingerprints."""
        row_of = {fingerprint: row for row, fingerprint in enumerate(fingerprints)}
        retracted = [
            (row_of[fingerprint], label)
            for fingerprint, labels in extension.retracted.items()
            for label in labels
        ]
        tensors = extension.statistics.save() | {
            "targets": torch.tensor(extension.mapping.targets),
            "retracted": torch.tensor(sorted(retracted), dtype=torch.long).view(-1, 2),
        }
        safetensors.torch.save_file(tensors, cache.folder / EXTENSION_FILE)
        return cls(cache.folder)

    def carry_over(self, old: ClassStatistics, features: Rows) -> ClassStatistics:
        """Take the corrected samples out of old statistics, and put those in the new classes.

        `features` are the cached samples', in the same space as the statistics.
        """
        if len(self._retracted_rows):
            old = old.excluding(features[self._retracted_rows], self._retracted_labels)
        return old.relabel(self._mapping)
