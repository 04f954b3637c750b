"""Routes every test sample on its own, with no task name, and tallies the outcomes."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import torch

from orchestrator.data import concerning
from orchestrator.hearing import Decision
from orchestrator.prediction import Predictor
from orchestrator.progress import Progress, begin
from workloads.base import Data, Encoding, Json, Outcome, Sample, Workload
from workloads.batching import batched
from workloads.errors import ExpertGateError, about

STRAYS_PER_TASK = 4
EXAMPLES_PER_TASK = 2


class Stray(NamedTuple):
    """A misrouted input."""

    name: str
    task: str
    taken_by: Json
    """The task that answered it, with that answer as a user is told it."""
    picture: bytes | None


class Evaluation:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._figures: dict[str, dict[str, array[float]]] = defaultdict(dict)
        self._rejected: Counter[str] = Counter()
        self._routes: dict[str, Counter[str]] = defaultdict(Counter)
        self.strays: list[Stray] = []
        self.examples: dict[str, list[Outcome]] = defaultdict(list)
        """The first of each of a task's first few batches."""

    def add(
        self, predictor: Predictor, task: str, encoding: Encoding, truths: Sequence[Any]
    ) -> list[Decision]:
        """Tally a batch of one task's samples, and give what was decided for each."""
        decisions = predictor.decide(encoding)
        strays = [row for row, decision in enumerate(decisions) if decision.task != task]
        own = iter(predictor.expert(task).answer(encoding, torch.tensor(strays)) if strays else [])
        outcomes = []
        for truth, (route, answer, *_, known) in zip(truths, decisions, strict=True):
            oracle = answer if route == task else next(own)
            if "error" in oracle:
                raise ExpertGateError(oracle["error"])
            outcomes.append(Outcome(truth, answer, oracle, route == task, known))
            for name, value in self._workload.measure(outcomes[-1]).items():
                self._figures[task].setdefault(name, array("d")).append(value)
            self._routes[task][route] += 1
            self._rejected[task] += not known
        if len(self.examples[task]) < EXAMPLES_PER_TASK:
            self.examples[task].append(outcomes[0])
        return decisions

    def metrics(self) -> Json:
        """For each task, and at the top level their mean over the tasks that have them."""
        tasks = {
            task: self._workload.summarise(self._figures[task])
            | self._per_sample(
                task, {"routing_accuracy": routes[task], "rejected": self._rejected[task]}
            )
            for task, routes in self._routes.items()
        }
        names = dict.fromkeys(name for own in tasks.values() for name in own)
        means = {name: fmean(own[name] for own in tasks.values() if name in own) for name in names}
        return {**means, "tasks": tasks}

    def confusion(self) -> dict[str, dict[str, float]]:
        """For each task, the share of its samples that went to each."""
        return {task: self._per_sample(task, routes) for task, routes in self._routes.items()}

    def _per_sample(self, task: str, totals: Mapping[str, float]) -> dict[str, float]:
        return {key: total / self._routes[task].total() for key, total in totals.items()}


def evaluate(predictor: Predictor, data: Mapping[str, Data], progress: Progress) -> Evaluation:
    evaluation, workload = Evaluation(predictor.workload), predictor.workload
    for task, source in data.items():
        advance = begin(progress, f"{task}: evaluating")
        strays: list[Stray] = []
        with concerning(task):
            for batch in batched(workload.tests(source, predictor.snapshot.task(task).details)):
                prepared = [_prepare(predictor, sample) for sample in batch]
                truths = [sample.truth for sample in batch]
                decisions = evaluation.add(predictor, task, workload.encode(prepared), truths)
                for sample, item, made in zip(batch, prepared, decisions, strict=True):
                    if made.task != task and len(strays) < STRAYS_PER_TASK:
                        picture = workload.picture(item)
                        strays.append(Stray(sample.name, task, made.as_told(), picture))
                advance(len(batch))
            if task not in evaluation.confusion():
                raise ExpertGateError("There are no test samples. Add some.")
        evaluation.strays += strays
    return evaluation


def _prepare(predictor: Predictor, sample: Sample) -> Any:
    with about(sample.name):
        return predictor.workload.prepare(sample.load())
