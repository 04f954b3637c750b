"""Learns a whole stream with default settings, as a user would, and sets the peers beside it."""

import time
from collections.abc import Mapping
from pathlib import Path
from statistics import mean
from typing import Any

import torch

from benchmarks.accuracy.peers import run_peers
from benchmarks.accuracy.probes import Probes
from benchmarks.accuracy.streams import Stream, cifar_tasks, image_tasks
from benchmarks.tables import Row, Tables
from orchestrator import Ensemble
from orchestrator.progress import Progress, begin
from orchestrator.store.locations import PathOrUrl
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_weights
from workloads.base import Json
from workloads.batching import batched
from workloads.classification.backbone import Backbone, BackboneSettings
from workloads.reading.images import to_pixels

IMAGE_SIZE = 112
COLOUR_PHOTOS = ["aircraft", "airliners", "birds", "cars", "flowers", "groceries", "landscapes"]


def domains(data: Path, root: Path, progress: Progress) -> Tables:
    stream = image_tasks(data)
    tables = _compare("Domains", stream, root, progress)
    begin(progress, "leaving tasks out, and damaging images")
    probes = Probes(root, stream)
    left_out = probes.left_out()
    left_out["mean"] = mean(left_out.values())
    for row in tables["Domains: each task"]:
        row["unknown if left out"] = left_out[row["task"]]
    return tables | {"Domains: damaged colour photos": probes.damaged(COLOUR_PHOTOS)}


def cifar(data: Path, root: Path, progress: Progress) -> Tables:
    return _compare("CIFAR-100", cifar_tasks(data), root, progress)


def default_size(data: Path, root: Path, progress: Progress) -> Tables:
    stream = image_tasks(data, ["scenes", "birds", "flowers"])
    times = _learn(ensemble := Ensemble.create(root, progress=progress), stream)
    metrics = ensemble.evaluate({name: task.test for name, task in stream.items()})
    return {"Default size: each task": _each_task(ensemble, metrics), "Default size: time": [times]}


def _learn(ensemble: Ensemble, stream: Stream) -> Row:
    """Ray's start is part of the cost. The bare pass, without decoding, is timed on both sides."""
    backbone = _backbone(ensemble.path)
    before = _bare_pass(backbone, stream)
    start = time.perf_counter()
    ensemble.learn({name: task.train for name, task in stream.items()})
    learning = time.perf_counter() - start
    bare = (before + _bare_pass(backbone, stream)) / 2
    return {"learning, s": round(learning), "bare pass, s": round(bare), "ratio": learning / bare}


def _compare(title: str, stream: Stream, root: Path, progress: Progress) -> Tables:
    ensemble = Ensemble.create(root, image_size=IMAGE_SIZE, progress=progress)
    times = _learn(ensemble, stream)
    begin(progress, f"evaluating each version, after {times}")
    probes = Probes(root, stream)
    versions = probes.after_each_task()
    ours = [[task["accuracy"] for task in metrics["tasks"].values()] for metrics in versions]
    results = [("Expert Gate", {}, ours), *run_peers(stream, _backbone(root), progress)]
    return {
        f"{title}: methods": [_summary(*result) for result in results],
        f"{title}: accuracy after each task": [
            {"after": task} | {name: mean(history[stage]) for name, _, history in results}
            for stage, task in enumerate(stream)
        ],
        f"{title}: each task": _each_task(ensemble, versions[-1]),
        f"{title}: calibration": probes.calibration(),
        f"{title}: time": [times],
    }


def _summary(method: str, settings: Json, history: list[list[float]]) -> Row:
    """Forgetting is the mean fall of each earlier task from its best accuracy to its last."""
    *earlier, last = history
    falls = [max(row[task] for row in earlier[task:]) - last[task] for task in range(len(earlier))]
    chosen = ", ".join(f"{key} {value}" for key, value in settings.items()) or "defaults"
    return {"method": method, "accuracy": mean(last), "forgetting": mean(falls), "settings": chosen}


def _each_task(ensemble: Ensemble, metrics: Mapping[str, Any]) -> list[Row]:
    figures = ("accuracy", "oracle_accuracy", "routing_accuracy", "rejected")
    rows = []
    tasks: list[Mapping[str, Any]] = [*ensemble.tasks(), {"name": "mean"}]
    for task in tasks:
        own = metrics["tasks"].get(task["name"], metrics)
        rows.append(
            {"task": task["name"]}
            | {key: task.get(key) for key in ("parent", "transfer", "depth")}
            | {key.removesuffix("_accuracy"): own[key] for key in figures}
        )
    return rows


def _bare_pass(backbone: Backbone, stream: Stream) -> float:
    model, seconds = backbone.top(len(backbone)).to(backbone.device, backbone.dtype), 0.0
    for batch in batched(image for task in stream.values() for image, _ in task.train):
        pixels = torch.stack([to_pixels(image, backbone.settings.image_size) for image in batch])
        images = backbone.normalise(pixels)
        start = time.perf_counter()
        model(images.to(backbone.dtype)).cpu()
        seconds += time.perf_counter() - start
    return seconds


def _backbone(root: PathOrUrl) -> Backbone:
    store = Store(root)
    settings = BackboneSettings.model_validate(store.manifest.settings)
    return Backbone(settings, load_weights(store, store.manifest.weights))
