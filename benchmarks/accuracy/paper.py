"""The paper's comparisons, on three tasks and on six."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import timm
import torch
from sklearn.neural_network import MLPClassifier
from torch import Tensor

from benchmarks.accuracy.networks import Caches, Network
from benchmarks.accuracy.streams import IMAGE_SIZE, Stream, cached, image_tasks
from benchmarks.tables import Row, Tables
from orchestrator import Ensemble
from orchestrator.progress import Progress, begin
from workloads.classification.backbone import BackboneOptions, ImageBackbone, fetch_backbone
from workloads.classifier.cache import TaskCache

BACKBONE = "resnet18.a1_in1k"
TASKS = ["scenes", "birds", "flowers", "cars", "aircraft", "groceries"]
STAGES = (TASKS[:3], TASKS)
LR_SCALES = (0.25, 1.0)

Models = dict[str, Network]
"""The network that answers for each task."""


@dataclass(frozen=True)
class Result:
    method: str
    told_the_task: bool
    accuracies: list[list[float]]
    """At each stage, for each task."""
    lr_scale: float | None = None


def paper(data: Path, root: Path, progress: Progress) -> Tables:
    stream = image_tasks(data, TASKS)
    backbone = ImageBackbone(
        *fetch_backbone(BackboneOptions(backbone=BACKBONE, image_size=IMAGE_SIZE))
    )
    begin(progress, "extracting the baselines' features")
    train = {t: cached(stream[t].train, root / "train" / t, backbone) for t in TASKS}
    test = {t: cached(stream[t].test, root / "test" / t, backbone) for t in TASKS}

    results = list(Baselines(backbone, train, test, progress).results())
    routers = [Result("MLP that sees all data", False, [_mlp(train, test, s) for s in STAGES])]
    for preset in ("paper", "default"):
        accuracy, routing = _ours(stream, root / preset, preset, progress)
        results.append(Result(f"Expert Gate, {preset} preset", False, accuracy))
        routers.append(Result(f"Expert Gate, {preset} preset", False, routing))
    return {
        "The paper's comparisons: accuracy": [
            _row(result)
            | {"told the task": result.told_the_task, "learning-rate scale": result.lr_scale}
            for result in results
        ],
        "The paper's comparisons: routing": list(map(_row, routers)),
    }


class Baselines:
    def __init__(
        self, backbone: ImageBackbone, train: Caches, test: Caches, progress: Progress
    ) -> None:
        imagenet_head = timm.create_model(BACKBONE, pretrained=True).get_submodule("fc")
        assert isinstance(imagenet_head, torch.nn.Linear)
        self._pretrained = Network(backbone, imagenet_head)
        self._train, self._test, self._progress = train, test, progress

    def results(self) -> Iterator[Result]:
        """Separate models use the learning rate of joint training. Sequential ones tune theirs."""
        first, every = STAGES
        rest = every[len(first) :]
        lr_scale, joint = self._best_lr_scale(lambda lr_scale: self._joint(first, lr_scale))
        yield self._result("Joint training", [joint, self._joint(every, lr_scale)], lr_scale)

        for lwf, name in [(False, "fine-tuned"), (True, "LwF")]:
            separate = {
                task: self._learn(self._pretrained, [task], lr_scale, lwf) for task in every
            }
            yield self._result(f"Separate {name} models", [separate, separate], lr_scale)
            if not lwf:
                most_confident = [self._most_confident(separate, tasks) for tasks in STAGES]
                yield Result("The most confident fine-tuned model", False, most_confident, lr_scale)

        for lwf, name in [(False, "fine-tuned"), (True, "with LwF")]:
            lr_scale, early = self._best_lr_scale(
                lambda lr_scale, lwf=lwf: self._in_sequence(self._pretrained, first, lr_scale, lwf)
            )
            late = self._in_sequence(early[first[0]], rest, lr_scale, lwf)
            yield self._result(f"One model {name} in sequence", [early, late], lr_scale)

    def _joint(self, tasks: list[str], lr_scale: float) -> Models:
        return dict.fromkeys(tasks, self._learn(self._pretrained, tasks, lr_scale, lwf=False))

    def _in_sequence(
        self, network: Network, tasks: list[str], lr_scale: float, lwf: bool
    ) -> Models:
        for task in tasks:
            network = self._learn(network, [task], lr_scale, lwf)
        return dict.fromkeys(network.heads, network)

    def _learn(self, network: Network, tasks: list[str], lr_scale: float, lwf: bool) -> Network:
        begin(self._progress, f"baselines: {', '.join(tasks)}{' by LwF' * lwf}, at {lr_scale}x LR")
        return network.trained_on({task: self._train[task] for task in tasks}, lr_scale, lwf)

    def _best_lr_scale(self, learn: Callable[..., Models]) -> tuple[float, Models]:
        """Choose on all three tasks' validation data, which a lifelong method would not have."""
        return max(
            ((lr_scale, learn(lr_scale)) for lr_scale in LR_SCALES),
            key=lambda tried: sum(n.score({t: self._train[t]}) for t, n in tried[1].items()),
        )

    def _result(self, method: str, stages: list[Models], lr_scale: float) -> Result:
        accuracies = [
            [_share(self._answer(models, t, t).argmax(1) == self._test[t].labels) for t in tasks]
            for models, tasks in zip(stages, STAGES, strict=True)
        ]
        return Result(method, True, accuracies, lr_scale)

    def _most_confident(self, models: Models, tasks: list[str]) -> list[float]:
        accuracies = []
        for number, task in enumerate(tasks):
            answers = [self._answer(models, expert, task).softmax(1).max(1) for expert in tasks]
            routed = torch.stack([answer.values for answer in answers]).argmax(0) == number
            accuracies.append(_share(routed & (answers[number].indices == self._test[task].labels)))
        return accuracies

    def _answer(self, models: Models, expert: str, task: str) -> Tensor:
        cache = self._test[task]
        return models[expert].logits(expert, cache, torch.ones_like(cache.validation))


def _ours(
    stream: Stream, root: Path, preset: str, progress: Progress
) -> tuple[list[list[float]], list[list[float]]]:
    Ensemble.create(
        root, backbone=BACKBONE, image_size=IMAGE_SIZE, preset=preset, progress=progress
    ).learn({task: stream[task].train for task in TASKS}, confirm=lambda _: True)
    stages = [
        Ensemble.open(root, at=len(tasks)).evaluate({task: stream[task].test for task in tasks})
        for tasks in STAGES
    ]
    accuracy, routing = (
        [[own[figure] for own in stage["tasks"].values()] for stage in stages]
        for figure in ("accuracy", "routing_accuracy")
    )
    return accuracy, routing


def _mlp(train: Caches, test: Caches, tasks: list[str]) -> list[float]:
    """Train an MLP to route, on the default gates' features of all tasks at once."""

    def features(cache: TaskCache) -> Tensor:
        return cache.gate_features[torch.arange(len(cache.labels))]

    owners = [task for task in tasks for _ in train[task].labels]
    router = MLPClassifier((100,), random_state=0)
    router.fit(torch.cat([features(train[task]) for task in tasks]), owners)
    return [float((router.predict(features(test[task])) == task).mean()) for task in tasks]


def _share(right: Tensor) -> float:
    return float(right.float().mean())


def _row(result: Result) -> Row:
    three, six = result.accuracies
    means = {"three tasks": fmean(three), "six tasks": fmean(six)}
    return {"method": result.method} | means | dict(zip(TASKS, six, strict=True))
