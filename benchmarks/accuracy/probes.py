"""Questions put to a store that has learned a stream."""

import io
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean

import torch
from PIL import Image, ImageEnhance

from benchmarks.accuracy.streams import Pairs, Stream
from benchmarks.tables import Row
from orchestrator.evaluation.metrics import Evaluation
from orchestrator.experts import Experts
from orchestrator.gating.arbiter import LinearArbiter
from orchestrator.gating.routing import Score
from orchestrator.gating.shard import GateShard
from orchestrator.hearing import Decision
from orchestrator.prediction import Predictor
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_workload
from workloads.base import Encoding, Json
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
        self._experts = Experts(self._store, load_workload(self._store))
        self._gates = GateShard(root)
        self._latest = self._predictor(len(stream))
        self._arbiter = LinearArbiter(self._store, self._latest.snapshot, self._gates)

    def after_each_task(self) -> list[Json]:
        """`evaluate` at each version, on the tasks learned by then, from one backbone pass."""
        predictors = [self._predictor(n + 1) for n in range(len(self._stream))]
        versions = [(predictor, Evaluation(predictor.workload)) for predictor in predictors]
        for index, (task, data) in enumerate(self._stream.items()):
            batches = list(self._encode(data.test))
            for predictor, evaluation in versions[index:]:
                for encoding, truths in batches:
                    evaluation.add(predictor, task, encoding, truths)
        return [evaluation.metrics() for _, evaluation in versions]

    def calibration(self) -> list[Row]:
        """The label's confidence is given the task, so it is judged on rightly routed inputs."""
        routes, labels, both, woken = [], [], [], []
        for task, data in self._stream.items():
            for encoding, truths in self._encode(data.test):
                woken += [len(self._arbiter.rivals(few)) for few in self._best(encoding)]
                for made, truth in zip(self._latest.decide(encoding), truths, strict=True):
                    routes.append((made.probabilities[made.task], made.task == task))
                    right = (made.task, made.answer["label"]) == (task, truth)
                    both.append((made.as_told()["confidence"], right))
                    if made.task == task:
                        labels.append((made.answer["confidence"], made.answer["label"] == truth))
        return [
            {
                "calibration error": calibration_error(both),
                "gate calibration error": calibration_error(routes),
                "label calibration error": calibration_error(labels),
                "experts woken": fmean(woken),
            }
        ]

    def left_out(self) -> dict[str, float]:
        """For each task, the share of its test images called unknown if its gate were absent."""
        arbiter, shares = self._arbiter, {}
        for task, data in self._stream.items():
            unknown = [
                not arbiter.known(row[None], next(s.task for s in scores if s.task != task))[0]
                for encoding, _ in self._encode(data.test)
                for row, scores in zip(encoding.features, self._best(encoding), strict=True)
            ]
            shares[task] = fmean(unknown)
        return shares

    def damaged(self, tasks: list[str]) -> list[Row]:
        rows = []
        for name, damage in DAMAGE.items():
            routed, rejected = [], []
            for task in tasks:
                made: list[Decision] = []
                for encoding, _ in self._encode(self._stream[task].test, damage):
                    made += self._latest.decide(encoding)
                routed.append(fmean(decision.task == task for decision in made))
                rejected.append(fmean(not decision.known for decision in made))
            rows.append({"images": name, "routing": fmean(routed), "rejected": fmean(rejected)})
        return rows

    def _predictor(self, version: int) -> Predictor:
        return Predictor(self._store.snapshot(version), GateShard(self._store.root), self._experts)

    def _best(self, encoding: Encoding) -> list[list[Score]]:
        return self._gates.best(self._latest.snapshot.version, encoding.features)

    def _encode(
        self, pairs: Pairs, damage: Callable[[Image.Image], Image.Image] = lambda image: image
    ) -> Iterator[tuple[Encoding, list[str]]]:
        workload = self._experts.workload
        for batch in batched(pairs):
            images = [damage(Image.open(io.BytesIO(content))) for content, _ in batch]
            yield workload.encode(list(map(workload.prepare, images))), [y for _, y in batch]


def calibration_error(claims: list[tuple[float, bool]]) -> float:
    """The mean gap between confidence and accuracy, over ten equal bins."""
    confidence, right = torch.tensor(claims, dtype=torch.float64).T
    gaps = (confidence * 10).long().clamp(max=9).bincount(confidence - right)
    return float(gaps.abs().sum() / len(claims))
