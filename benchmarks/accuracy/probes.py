"""Measurements on a store that has learned a stream of tasks."""

import io
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import torch
from PIL import Image, ImageEnhance
from torch import Tensor

from benchmarks.accuracy.streams import Pairs, Stream
from benchmarks.tables import Row
from orchestrator.evaluation.metrics import Evaluation
from orchestrator.gating.router import Router
from orchestrator.gating.routes import Candidates, Route, Scope, as_candidates
from orchestrator.inference.experts import ExpertCache
from orchestrator.inference.families import contesting_family
from orchestrator.inference.predictor import Predictor
from orchestrator.schemas import Metrics
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_workload
from workloads.batching import batched


def _jpeg(image: Image.Image) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=30)
    return Image.open(file)


DAMAGE: dict[str, Callable[[Image.Image], Image.Image]] = {
    "turned grey": lambda image: image.convert("L"),
    "halved in size": lambda image: image.resize((image.width // 2, image.height // 2)),
    "at half brightness": lambda image: ImageEnhance.Brightness(image).enhance(0.5),
    "at JPEG quality 30": _jpeg,
}


class Probes:
    def __init__(self, root: Path, stream: Stream) -> None:
        self._store, self._stream = Store(root), stream
        self._experts = ExpertCache(self._store, load_workload(self._store))
        self._latest = self._predictor(len(stream))

    def after_each_task(self) -> list[Metrics]:
        """Evaluate each version on the tasks learned by then, from one backbone pass."""
        encode = self._experts.workload.encode
        predictors = [self._predictor(n + 1) for n in range(len(self._stream))]
        versions = [(predictor, Evaluation(predictor)) for predictor in predictors]
        for index, (task, data) in enumerate(self._stream.items()):
            for inputs, truths in self._batches(data.test):
                encoded = encode(inputs)
                for predictor, evaluation in versions[index:]:
                    evaluation.add(task, predictor.predict_all(encoded), truths)
        return [evaluation.metrics() for _, evaluation in versions]

    def calibration(self) -> list[Row]:
        """The label's confidence is given the task, so it is judged on rightly routed inputs."""
        tasks, labels, both, experts_run, contested = [], [], [], [], 0
        for task, data in self._stream.items():
            for inputs, truths in self._batches(data.test):
                predictions = self._latest.predict_all(inputs)
                routes = self._routes(predictions[0].encoding.features)
                experts_run += [len(route.contenders) for route in routes]
                contested += sum(bool(contesting_family(self._latest.snapshot, r)) for r in routes)
                for made, truth in zip(predictions, truths, strict=True):
                    right_task = made.selection.task == task
                    right_label = made.answer["label"] == truth
                    tasks.append((made.selection.task_confidence, right_task))
                    both.append((made.task_and_answer()["confidence"], right_task and right_label))
                    if right_task:
                        labels.append((made.answer["confidence"], right_label))
        return [
            {
                "calibration error": calibration_error(both),
                "gate calibration error": calibration_error(tasks),
                "label calibration error": calibration_error(labels),
                "experts run": fmean(experts_run),
                "settled by a family": contested / len(tasks),
            }
        ]

    def left_out(self) -> dict[str, float]:
        """For each task, the share of its test images called unknown if its gate were absent."""
        shares, encode = {}, self._experts.workload.encode
        for task, data in self._stream.items():
            others = as_candidates(self._stream.keys() - {task})
            shares[task] = fmean(
                not route.known
                for inputs, _ in self._batches(data.test)
                for route in self._routes(encode(inputs).features, others)
            )
        return shares

    def damaged(self, tasks: list[str]) -> list[Row]:
        rows = []
        for name, damage in DAMAGE.items():
            routed, rejected = [], []
            for task in tasks:
                results = [
                    (made.selection.task, made.known)
                    for inputs, _ in self._batches(self._stream[task].test, damage)
                    for made in self._latest.predict_all(inputs)
                ]
                routed.append(fmean(selected == task for selected, _ in results))
                rejected.append(fmean(not known for _, known in results))
            rows.append({"images": name, "routing": fmean(routed), "rejected": fmean(rejected)})
        return rows

    def _predictor(self, version: int) -> Predictor:
        return Predictor(self._store.snapshot(version), Router(self._store), self._experts)

    def _routes(self, features: Tensor, candidates: Candidates = ()) -> list[Route]:
        version = self._latest.snapshot.version
        routes = self._latest.gates.route(features, [Scope(version, candidates)] * len(features))
        return cast(list[Route], routes)  # no gate is damaged

    def _batches(
        self, pairs: Pairs, damage: Callable[[Image.Image], Image.Image] = lambda image: image
    ) -> Iterator[tuple[list[Any], list[str]]]:
        for batch in batched(pairs):
            images = [damage(Image.open(io.BytesIO(content))) for content, _ in batch]
            yield list(map(self._experts.workload.prepare, images)), [y for _, y in batch]


def calibration_error(claims: list[tuple[float, bool]]) -> float:
    """The mean gap between confidence and accuracy, over ten equal bins."""
    confidence, right = torch.tensor(claims, dtype=torch.float64).T
    gaps = (confidence * 10).long().clamp(max=9).bincount(confidence - right)
    return float(gaps.abs().sum() / len(claims))
