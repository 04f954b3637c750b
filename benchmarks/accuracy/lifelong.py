"""Learns a whole stream with default settings, as a user would, and sets the peers beside it."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import mean
from typing import Any

import torch

from benchmarks.accuracy import in_process
from benchmarks.accuracy.peers import Result, run_peers
from benchmarks.accuracy.probes import Probes
from benchmarks.accuracy.streams import IMAGE_SIZE, Stream, TaskData, cifar, image_tasks
from benchmarks.tables import Row, Tables
from orchestrator import Ensemble
from orchestrator.progress import Progress, begin
from orchestrator.store.locations import PathOrUrl
from orchestrator.store.store import Store, file_key
from orchestrator.store.tensors import load_weights
from workloads.batching import batched
from workloads.classification.backbone import BackboneSettings, ImageBackbone
from workloads.reading.images import to_pixels

COLOUR_PHOTOS = ["aircraft", "airliners", "birds", "cars", "flowers", "groceries", "landscapes"]
OURS, CEILING = "Expert Gate", "One adapter, trained on all tasks at once"


def domains(data: Path, root: Path, progress: Progress, use_ray: bool, peers: bool) -> Tables:
    stream = image_tasks(data)
    tables = _compare("Domains", stream, root, progress, use_ray, peers)
    begin(progress, "leaving tasks out, and damaging images")
    probes = Probes(root, stream)
    left_out = probes.left_out()
    left_out["mean"] = mean(left_out.values())
    for row in tables["Domains: each task"]:
        row["unknown if left out"] = left_out[row["task"]]
    return tables | {"Domains: damaged colour photos": probes.damaged(COLOUR_PHOTOS)}


def look_alikes(
    source: str,
    data: Path,
    root: Path,
    progress: Progress,
    use_ray: bool,
    peers: bool,
    orders: Sequence[int],
) -> Tables:
    """One data set's classes, dealt into tasks in each of several random orders.

    What does not depend on the order is measured with order 0, and so is all the detail.
    """
    if source == "cifar":
        title, whole, parts = "CIFAR-100", cifar(data), 10
    else:
        title, whole, parts = f"Split {source}", image_tasks(data, [source])[source], 4
    tables: Tables = {}
    accuracies: dict[str, dict[int, float]] = defaultdict(dict)
    for order in orders:
        stream, store = whole.split(parts, order), root / f"order {order}"
        measured = _compare(title, stream, store, progress, use_ray, peers, adapted_only=order > 0)
        if order == 0:
            measured[f"{title}: methods"].append(_ceiling(whole, root / "ceiling", progress))
            tables = measured
        for row in measured[f"{title}: methods"]:
            accuracies[row["method"]][order] = row["accuracy"]
    spread = [
        {"method": method, "accuracy": mean(own.values())}
        | {f"order {order}": own.get(order) for order in orders}
        for method, own in accuracies.items()
    ]
    return {f"{title}: class orders": spread} | tables


def default_size(data: Path, root: Path, progress: Progress) -> Tables:
    stream = image_tasks(data, ["scenes", "birds", "flowers"])
    times = _learn(ensemble := Ensemble.create(root, progress=progress), stream, progress, True)
    metrics = in_process.evaluate(root, stream)
    return {"Default size: each task": _each_task(ensemble, metrics), "Default size: time": [times]}


def _learn(ensemble: Ensemble, stream: Stream, progress: Progress, use_ray: bool) -> Row:
    """Ray's start is part of the cost. The bare pass, without decoding, is timed afterwards."""
    start = time.perf_counter()
    if use_ray:
        ensemble.learn({name: task.train for name, task in stream.items()}, confirm=lambda _: True)
    else:
        in_process.learn(ensemble.path, stream, progress)
    learning, bare = time.perf_counter() - start, _bare_pass(_backbone(ensemble.path), stream)
    return {"learning, s": round(learning), "bare pass, s": round(bare), "ratio": learning / bare}


def _compare(
    title: str,
    stream: Stream,
    root: Path,
    progress: Progress,
    use_ray: bool,
    peers: bool,
    adapted_only: bool = False,
) -> Tables:
    ensemble = Ensemble.create(root, image_size=IMAGE_SIZE, progress=progress)
    times = _learn(ensemble, stream, progress, use_ray)
    begin(progress, f"evaluating, after {times}")
    probes = Probes(root, stream)
    versions = [in_process.evaluate(root, stream)] if adapted_only else probes.after_each_task()
    ours = [[task["accuracy"] for task in metrics["tasks"].values()] for metrics in versions]
    results = [Result(OURS, {}, ours)]
    results += run_peers(stream, _backbone(root), progress, adapted_only) if peers else []
    methods = {f"{title}: methods": list(map(_summary, results))}
    if adapted_only:
        return methods
    return methods | {
        f"{title}: accuracy after each task": [
            {"after": task} | {r.method: mean(r.history[stage]) for r in results if r.history[1:]}
            for stage, task in enumerate(stream)
        ],
        f"{title}: each task": _each_task(ensemble, versions[-1]),
        f"{title}: calibration": probes.calibration(),
        f"{title}: size": [_size(Store(root))],
        f"{title}: time": [times],
    }


def _ceiling(whole: TaskData, root: Path, progress: Progress) -> Row:
    in_process.learn(root, {"all": whole}, progress)
    accuracy = in_process.evaluate(root, {"all": whole})["accuracy"]
    return _summary(Result(CEILING, {}, [[accuracy]]))


def _summary(result: Result) -> Row:
    """Forgetting is the mean fall of each earlier task from its best accuracy to its last."""
    *earlier, last = result.history
    falls = [max(row[task] for row in earlier[task:]) - last[task] for task in range(len(earlier))]
    chosen = ", ".join(f"{key} {value}" for key, value in result.settings.items()) or "defaults"
    figures = {"accuracy": mean(last), "forgetting": mean(falls) if falls else None}
    return {"method": result.method, **figures, "settings": chosen}


def _size(store: Store) -> Row:
    """Leave out the backbone. `gc` would delete the family files that only old versions need."""
    files, latest = store.files.walk(), store.snapshot()
    every = sum(file.size for file in files.values()) - files[file_key(store.manifest.weights)].size
    needed = sum(files[file_key(name)].size for name in latest.owners)
    per_task = 1e6 * len(latest.tasks)
    return {"MB a task": every / per_task, "MB a task, latest version": needed / per_task}


def _each_task(ensemble: Ensemble, metrics: Mapping[str, Any]) -> list[Row]:
    figures = ("accuracy", "oracle_accuracy", "routing_accuracy", "rejected")
    rows = []
    tasks: list[Mapping[str, Any]] = [*ensemble.tasks(), {"name": "mean"}]
    for task in tasks:
        own = metrics["tasks"].get(task["name"], metrics)
        rows.append(
            {"task": task["name"]}
            | {key: task.get(key) for key in ("parent", "transfer", "depth", "family")}
            | {key.removesuffix("_accuracy"): own[key] for key in figures}
        )
    return rows


def _bare_pass(backbone: ImageBackbone, stream: Stream) -> float:
    model, seconds = backbone.top(len(backbone)).to(backbone.device, backbone.dtype), 0.0
    for batch in batched(image for task in stream.values() for image, _ in task.train):
        pixels = torch.stack([to_pixels(image, backbone.settings.image_size) for image in batch])
        images = backbone.normalise(pixels)
        start = time.perf_counter()
        model(images.to(backbone.dtype)).cpu()
        seconds += time.perf_counter() - start
    return seconds


def _backbone(root: PathOrUrl) -> ImageBackbone:
    store = Store(root)
    settings = BackboneSettings.model_validate(store.manifest.settings)
    return ImageBackbone(settings, load_weights(store, store.manifest.weights))
