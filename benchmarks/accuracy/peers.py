"""Runs the peers on a stream, each with the settings that validate best.

The settings are chosen with the whole stream's validation data in hand, which favours the peers.
Each is run on the class token, as it was published, and again on the features that our gates read.
"""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from benchmarks.accuracy import peer_methods as methods
from benchmarks.accuracy.peer_features import CLASS_TOKEN, OURS, Features, StreamFeatures
from benchmarks.accuracy.streams import Stream
from orchestrator.progress import Progress, begin
from workloads.base import Json
from workloads.classification.backbone import ImageBackbone
from workloads.classifier.adapters import Adapter
from workloads.classifier.tuning import Schedule


class Peer(NamedTuple):
    name: str
    method: Callable[[Features, Features], methods.Scorer]
    grid: Mapping[str, Sequence[Any]]
    is_adapted: bool = False
    """Whether it tunes an adapter on the first task."""
    views: tuple[str, ...] = (CLASS_TOKEN, OURS)


class Result(NamedTuple):
    method: str
    settings: Json
    history: list[list[float]]
    """The accuracy on each task so far, after each task or only after the last."""


RANPAC_GRID = {"ridge": (30, 100, 300, 1000, 3000)}
PEERS = [
    Peer("RanPAC", methods.ranpac, RANPAC_GRID, is_adapted=True),
    Peer("AnaCP", methods.anacp, {"ridge": (10, 100)}, is_adapted=True),
    Peer("RanPAC, frozen", methods.ranpac, RANPAC_GRID),
    Peer("KLDA", methods.klda, {"gamma": (0.25, 1), "ridge": (0.1, 1)}),
    # It inverts a full covariance for each class, which takes minutes on the wider view.
    Peer("Avalanche's FeCAM", methods.fecam, {"shrink": (0.3, 1, 3)}, views=(CLASS_TOKEN,)),
    Peer("Avalanche's nearest class mean", methods.nearest_class_mean, {}),
]
SCHEDULES = [Schedule(epochs=4, lr=5e-4, head_lr=1e-3), Schedule(epochs=10, lr=2e-3, head_lr=1e-3)]
"""For the first task's adapter. RanPAC's validation accuracy chooses between them."""
QUICK = {methods.nearest_class_mean, methods.ranpac}
"""These are fitted after every task, to measure forgetting."""


def run_peers(
    stream: Stream, backbone: ImageBackbone, progress: Progress, adapted_only: bool = False
) -> Iterator[Result]:
    """Yield each peer's result. Only those with an adapter depend on the order of the tasks."""
    with tempfile.TemporaryDirectory() as folder:
        begin(progress, "tuning the peers' first-task adapter")
        features = StreamFeatures(stream, backbone, Path(folder))
        schedule, adapter = max(
            ((each, features.first_task_adapter(each)) for each in SCHEDULES),
            key=lambda tried: tune(PEERS[0], features.extract("train", tried[1], CLASS_TOKEN))[0],
        )
        tuned = {"adapter epochs": schedule.epochs, "adapter lr": schedule.lr}
        for peer in (peer for peer in PEERS if peer.is_adapted or not adapted_only):
            for view in peer.views:
                begin(progress, name := peer.name + ", on our features" * (view == OURS))
                own = adapter if peer.is_adapted else {}
                settings, history = _run(peer, features, own, view, not adapted_only)
                yield Result(name, settings | (tuned if peer.is_adapted else {}), history)


def _run(
    peer: Peer, features: StreamFeatures, adapter: Adapter, view: str, each_stage: bool
) -> tuple[Json, list[list[float]]]:
    train, test = (features.extract(split, adapter, view) for split in ("train", "test"))
    (_, settings), last = tune(peer, train), int(train.tasks.max())
    history = []
    for stage in range(last + 1) if each_stage and peer.method in QUICK else [last]:
        seen, asked = train[train.tasks <= stage], test[test.tasks <= stage]
        history.append(accuracies(peer.method(seen, asked)(**settings), asked))
    return settings, history


def tune(peer: Peer, train: Features) -> tuple[float, Json]:
    """Return the best validation accuracy, and the settings that gave it."""
    validation = train[train.validation]
    scorer = peer.method(train[~train.validation], validation)
    options = [dict(zip(peer.grid, row, strict=True)) for row in product(*peer.grid.values())]
    tried = [(sum(accuracies(scorer(**each), validation)), each) for each in options]
    return max(tried, key=lambda pair: pair[0])


def accuracies(scores: Tensor, truth: Features) -> list[float]:
    right = truth.tasks.bincount((scores.argmax(1) == truth.labels).double())
    return (right / truth.tasks.bincount()).tolist()
