"""The features that the peers read: frozen, or under an adapter tuned on the first task."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.accuracy.streams import Stream, cached
from orchestrator.learning.trainer import TrainingLoop
from orchestrator.progress import silent
from workloads.classification.backbone import ImageBackbone
from workloads.classifier.adapters import Adapter
from workloads.classifier.adapting import expert_tuning
from workloads.classifier.cache import TaskCache
from workloads.classifier.depths import default_depth
from workloads.classifier.tuning import Schedule

CLASS_TOKEN, OURS = "class token", "our features"


@dataclass(frozen=True)
class Features:
    """Samples in task order. Labels number the classes of the whole stream, in that order too."""

    x: Tensor
    labels: Tensor
    tasks: Tensor
    validation: Tensor

    def __getitem__(self, mask: Tensor) -> "Features":
        return Features(*(field[mask] for field in vars(self).values()))


class StreamFeatures:
    """Extracts through our own cache, for the same pixels and validation samples."""

    def __init__(self, stream: Stream, backbone: ImageBackbone, folder: Path) -> None:
        self._backbone = backbone
        self._caches = {
            split: [
                cached(getattr(task, split), folder / split / name, backbone)
                for name, task in stream.items()
            ]
            for split in ("train", "test")
        }
        assert all(a.classes == b.classes for a, b in zip(*self._caches.values(), strict=True))

    def first_task_adapter(self, schedule: Schedule) -> Adapter:
        """Tune an adapter as our experts are tuned, but on this schedule."""
        cache, depth = self._caches["train"][0], default_depth(len(self._backbone))
        branch, tuning = expert_tuning(self._backbone, cache, depth, {}, schedule)
        tuning.run(TrainingLoop(silent))
        return branch.adapter()

    def extract(self, split: str, adapter: Adapter, view: str) -> Features:
        features = _join(self._caches[split], self._backbone, adapter)
        width = self._backbone.feature_blocks[0] if view == CLASS_TOKEN else None
        return replace(features, x=features.x[:, :width].contiguous())


def _join(caches: Sequence[TaskCache], backbone: ImageBackbone, adapter: Adapter) -> Features:
    parts, first = [], 0
    for task, cache in enumerate(caches):
        rows = torch.arange(len(cache.labels))
        x = cache.adapted_features(backbone, adapter)[rows]
        parts.append((x, first + cache.labels, torch.full_like(rows, task), cache.validation))
        first += len(cache.classes)
    return Features(*map(torch.cat, zip(*parts, strict=True)))
