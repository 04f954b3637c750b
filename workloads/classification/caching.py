"""Reads a task's images into its cache, and describes them to the gate."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from workloads.base import Advance, Data, Extension, GateData, Mapper, Sample
from workloads.classification.augmentations import AugmentationSampler
from workloads.classification.backbone import Backbone
from workloads.classification.cache import ExtensionCache, TaskCache, extract
from workloads.classification.data.sources import read_split
from workloads.classification.survey import identify, training_samples
from workloads.errors import ExpertGateError

Samples = Iterable[tuple[Sample, bool]]
"""Each sample, and whether it is in the user's validation split."""


def cache_task(
    backbone: Backbone,
    data: Data,
    folder: Path,
    advance: Advance,
    mapper: Mapper,
    extension: Extension | None = None,
) -> GateData:
    """Cache all of a new task's images, or those that an extension adds."""
    samples: Samples = training_samples(data)
    if extension:
        samples, count = _added(samples, extension), len(extension.added)
    else:
        count = sum(1 for _ in read_split(data, "train"))
    sampler, names, fingerprints = AugmentationSampler(backbone, count), [], []

    def recorded() -> Iterator[tuple[Sample, bool]]:
        for sample, validation_only in sampler.observe(samples):
            names.append(sample.name)
            fingerprints.append(identify(sample).fingerprint)
            yield sample, validation_only

    extract_all = partial(mapper, lambda workload, batch: extract(workload.backbone, batch))
    classes = extension.mapping.classes if extension else ()
    cache = TaskCache.write(recorded(), folder, extract_all, advance, classes)
    return GateData(
        cache.gate_features,
        cache.labels,
        cache.folds,
        sampler.augmentations(),
        cache.notes,
        classes=cache.classes,
        names=names,
        fingerprints=fingerprints,
        prior=ExtensionCache.of(cache, extension, fingerprints).prior if extension else None,
    )


def _added(samples: Samples, extension: Extension) -> Samples:
    """Yield each added sample once, then those of the validation split that repeat none of them."""
    waiting = set(extension.added)
    added = {sample.fingerprint for sample in waiting}
    for sample, validation_only in samples:
        own = identify(sample)
        if validation_only:
            if own.fingerprint not in added and own.label in extension.mapping.classes:
                yield sample, True
        elif own in waiting:
            waiting.remove(own)
            yield sample, False
    if waiting:
        raise ExpertGateError("The data changed while it was being read. Run the command again.")
