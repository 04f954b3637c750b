"""Predicts test samples with no task name given, and computes the metrics."""

import logging
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple, cast

import torch

from orchestrator.data.naming import about_task
from orchestrator.evaluation.classes import ClassConfusion, Label
from orchestrator.inference.prediction import Prediction
from orchestrator.inference.predictor import Predictor
from orchestrator.progress import Progress, begin
from orchestrator.schemas import Metrics
from orchestrator.store.records import Task
from orchestrator.store.versions import Snapshot
from workloads.base import Data, Json, Outcome, Sample, Workload
from workloads.batching import batched
from workloads.errors import ExpertGateError
from workloads.loading import decode_or_raise

log = logging.getLogger(__name__)

MISTAKES_PER_TASK = {"misrouted": 4, "mislabelled": 12}
"""How many of each kind are kept for the report."""
EXAMPLES_PER_TASK = 2


class Mistake(NamedTuple):
    """A test sample that went to another task, or got another label."""

    name: str
    truth: Any
    answer: Json
    """The task that answered, with its answer as users see it."""
    picture: bytes | None
    text: str | None


class Evaluation:
    """Accumulates one version's outcomes on test samples."""

    def __init__(self, predictor: Predictor, named_as: Snapshot | None = None) -> None:
        """`named_as` is another version, whose class names the test samples have."""
        self._predictor, self.snapshot = predictor, predictor.snapshot
        self._named_as = named_as or self.snapshot
        self._names: dict[str, dict[str, str | None]] = {}
        self._values: dict[str, dict[str, array[float]]] = defaultdict(dict)
        self._rejected: Counter[str] = Counter()
        self._routes: dict[str, Counter[str]] = defaultdict(Counter)
        self.classes = ClassConfusion()
        self.mistakes: dict[str, dict[str, list[Mistake]]] = {k: {} for k in MISTAKES_PER_TASK}
        """The first few of each kind and task, for the report."""
        self.examples: dict[str, list[Outcome]] = defaultdict(list)
        """A few outcomes of each task, for `Workload.illustrate`."""

    def add(self, task: str, predictions: Sequence[Prediction], truths: Sequence[Any]) -> None:
        """Add one whole batch of a task's samples, but for those of classes that it lacks."""
        routes = [prediction.selection.task for prediction in predictions]
        oracles = [prediction.answer for prediction in predictions]
        if misrouted := [row for row, route in enumerate(routes) if route != task]:
            expert, encoding = self._predictor.expert(task), predictions[0].encoding
            answers = expert.answer(encoding, torch.tensor(misrouted))
            for row, answer in zip(misrouted, answers, strict=True):
                oracles[row] = answer
        workload, classes = self._predictor.workload, set(self._class_names(task).values())
        for truth, made, oracle, route in zip(truths, predictions, oracles, routes, strict=True):
            if "error" in oracle:
                raise ExpertGateError(oracle["error"])
            if self._named_as is not self.snapshot and classes and truth not in classes:
                continue
            answer = self._renamed(route, made.answer)
            outcome = Outcome(truth, answer, self._renamed(task, oracle), route == task, made.known)
            for name, value in workload.measure(outcome).items():
                self._values[task].setdefault(name, array("d")).append(value)
            if classes:
                self.classes.add(Label(task, truth), Label(route, answer[workload.answer_key]))
            self._routes[task][route] += 1
            self._rejected[task] += not made.known
            if made is predictions[0] and len(self.examples[task]) < EXAMPLES_PER_TASK:
                self.examples[task].append(outcome)

    def keep_mistake(self, task: str, sample: Sample, prepared: Any, made: Prediction) -> None:
        """Keep a sample for the report, if it is among the task's first few mistakes."""
        workload = self._predictor.workload
        if made.selection.task != task:
            kind = "misrouted"
        elif self._class_names(task) and made.answer[workload.answer_key] != sample.truth:
            kind = "mislabelled"
        else:
            return
        if len(kept := self.mistakes[kind].setdefault(task, [])) < MISTAKES_PER_TASK[kind]:
            shown = workload.picture(prepared), workload.describe(prepared).get("text")
            kept.append(Mistake(sample.name, sample.truth, made.task_and_answer(), *shown))

    def rename_samples(self, rename: Callable[[str], str]) -> None:
        """Change the names under which the mistakes are shown."""
        for kept in (kept for by_task in self.mistakes.values() for kept in by_task.values()):
            kept[:] = [each._replace(name=rename(each.name)) for each in kept]

    def metrics(self) -> Metrics:
        """Return each task's metrics, and each metric's mean over the tasks that have it."""
        tasks: dict[str, Json] = {}
        for task, routes in self._routes.items():
            counts = {"routing_accuracy": routes[task], "rejected": self._rejected[task]}
            summary = self._predictor.workload.summarise(self._values[task])
            tasks[task] = summary | self._shares(task, counts)
        names = dict.fromkeys(name for own in tasks.values() for name in own)
        means = {name: fmean(own[name] for own in tasks.values() if name in own) for name in names}
        for task, own in tasks.items():
            own["samples"] = self._routes[task].total()
            if classes := list(filter(None, self._class_names(task).values())):
                own["classes"] = {name: self.classes.metrics(Label(task, name)) for name in classes}
        samples = sum(own["samples"] for own in tasks.values())
        return cast(Metrics, {**means, "samples": samples, "tasks": tasks})

    def confusion(self) -> dict[str, dict[str, float]]:
        """Return [true task][routed task]: the share of the true task's samples."""
        return {task: self._shares(task, routes) for task, routes in self._routes.items()}

    def _shares(self, task: str, counts: Mapping[str, float]) -> dict[str, float]:
        return {key: count / self._routes[task].total() for key, count in counts.items()}

    def _class_names(self, task: str) -> dict[str, str | None]:
        """Map each of a task's classes to its name in the test data, or None if it has none."""
        if task not in self._names:
            own = self.snapshot.task(task)
            later = self._named_as.tasks.get(task, own)
            since = len(own.renames)
            if later.renames[:since] != own.renames:  # it does not descend from this one
                since = len(later.renames)
            self._names[task] = {name: later.current_name(name, since) for name in own.classes}
        return self._names[task]

    def _renamed(self, task: str, answer: Json) -> Json:
        key, names = self._predictor.workload.answer_key, self._class_names(task)
        return answer | {key: names[answer[key]] or ""} if names else answer


class Evaluated(NamedTuple):
    """The results of the version in use, and of the one that it is compared with."""

    own: Evaluation
    baseline: Evaluation | None


def evaluate(
    predictor: Predictor, data: Mapping[str, Data], progress: Progress, against: Predictor | None
) -> Evaluated:
    """Evaluate each named task on the test samples in its data. Both versions share one pass."""
    evaluation, workload = Evaluation(predictor), predictor.workload
    baseline = Evaluation(against, predictor.snapshot) if against else None
    for task, source in data.items():
        advance = begin(progress, f"{task}: evaluating")
        with about_task(task):
            tests = _tests(workload, source, predictor.snapshot.task(task))
            for batch in batched(tests, workload.window):
                inputs = decode_or_raise(workload.prepare, batch)
                predictions, truths = predictor.predict_all(inputs), [each.truth for each in batch]
                evaluation.add(task, predictions, truths)
                for sample, prepared, made in zip(batch, inputs, predictions, strict=True):
                    evaluation.keep_mistake(task, sample, prepared, made)
                if against and baseline and task in against.snapshot.tasks:
                    baseline.add(task, against.predict_all(predictions[0].encoding), truths)
                advance(len(batch))
            if task not in evaluation.confusion():
                raise ExpertGateError("There are no test samples. Add some.")
        log.info("The samples of %r were routed to %s", task, evaluation.confusion()[task])
    return Evaluated(evaluation, baseline)


def _tests(workload: Workload, data: Data, task: Task) -> Iterator[Sample]:
    """Yield the test samples, following renamed classes and leaving out dropped ones."""
    former = {old: task.current_name(old, since) for since, (old, _) in enumerate(task.renames)}
    former = {old: new for old, new in former.items() if old not in task.classes}
    details = task.details | {"classes": [*task.classes, *former]} if former else task.details
    for sample in workload.tests(data, details):
        if not former or sample.truth not in former:
            yield sample
        elif (name := former[sample.truth]) in task.classes:
            yield replace(sample, truth=name)
