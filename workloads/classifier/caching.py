"""Reads a task's samples into its cache, and describes them to the gate."""

from functools import partial
from pathlib import Path

import torch

from workloads.base import Advance, Augmentation, Data, Extension, GateData, Mapper, Sample
from workloads.classifier.backbone import Backbone
from workloads.classifier.cache import ExtensionCache, TaskCache, extract
from workloads.classifier.reader import Reader, Samples
from workloads.errors import ExpertGateError
from workloads.loading import decode_or_raise

AUGMENTED_SAMPLES = (24, 96)
"""The fewest and the most. Between them it is half, so two augmentations cost one more pass."""


def cache_task(
    backbone: Backbone,
    reader: Reader,
    data: Data,
    folder: Path,
    advance: Advance,
    mapper: Mapper,
    extension: Extension | None = None,
) -> GateData:
    """Cache all of a new task's samples, or those that an extension adds."""
    samples = reader.training_samples(data)
    if extension:
        samples, count = _added(reader, samples, extension), len(extension.added)
    else:
        count = sum(1 for _ in reader.layout(data).read("train"))
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    fewest, most = AUGMENTED_SAMPLES
    chosen, names, fingerprints = set(order[: min(max(fewest, count // 2), most)].tolist()), [], []
    to_augment: dict[int, Sample] = {}

    def recorded() -> Samples:
        """All is done in one pass, because a second might come in another order."""
        for row, (sample, validation_only) in enumerate(samples):
            names.append(sample.name)
            fingerprints.append(reader.identify(sample).fingerprint)
            if row in chosen and not validation_only:
                to_augment[row] = sample
            yield sample, validation_only

    extract_all = partial(mapper, lambda workload, batch: extract(workload.backbone, batch))
    classes = extension.mapping.classes if extension else ()
    cache = TaskCache.write(backbone, recorded(), folder, extract_all, advance, classes)
    rows = torch.tensor(list(to_augment))
    by_change = torch.stack(decode_or_raise(backbone.augment, to_augment.values()), 1)
    return GateData(
        cache.gate_features,
        cache.labels,
        cache.folds,
        [Augmentation(rows, backbone.features(inputs)) for inputs in by_change],
        cache.notes,
        classes=cache.classes,
        names=names,
        fingerprints=fingerprints,
        prior=ExtensionCache.of(cache, extension, fingerprints).prior if extension else None,
    )


def _added(reader: Reader, samples: Samples, extension: Extension) -> Samples:
    """Yield each added sample once, then those of the validation split that repeat none of them."""
    waiting = set(extension.added)
    added = {sample.fingerprint for sample in waiting}
    for sample, validation_only in samples:
        own = reader.identify(sample)
        if validation_only:
            if own.fingerprint not in added and own.label in extension.mapping.classes:
                yield sample, True
        elif own in waiting:
            waiting.remove(own)
            yield sample, False
    if waiting:
        raise ExpertGateError("The data changed while it was being read. Run the command again.")
