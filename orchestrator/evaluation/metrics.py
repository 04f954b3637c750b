"""Routes every test sample on its own, with no task name, and averages the outcomes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from orchestrator.data import concerning
from orchestrator.prediction import Predictor
from orchestrator.progress import Progress, begin
from workloads.base import Json, Outcome, Sample
from workloads.batching import batched
from workloads.errors import ExpertGateError


def evaluate(predictor: Predictor, data: Mapping[str, Any], progress: Progress) -> Json:
    """Metrics for each task, and at the top level their mean over tasks."""
    tasks = {}
    for name, source in data.items():
        with concerning(name):
            tasks[name] = _mean(_measure(predictor, name, source, progress))
    return {**_mean(tasks.values()), "tasks": tasks}


def _measure(
    predictor: Predictor, task: str, source: Any, progress: Progress
) -> Iterator[dict[str, float]]:
    workload = predictor.workload
    advance = begin(progress, f"{task}: evaluating")
    for batch in batched(workload.tests(source, predictor.snapshot.task(task).details)):
        encoding = workload.encode([_prepare(predictor, sample) for sample in batch])
        routes = [scores[0] for scores in predictor.route(encoding)]
        answers = predictor.consult(encoding, [route.task for route in routes])
        astray = any(route.task != task for route in routes)
        oracles = predictor.consult(encoding, [task] * len(batch)) if astray else answers
        for sample, route, answer, oracle in zip(batch, routes, answers, oracles, strict=True):
            right_task = route.task == task
            outcome = Outcome(
                sample.truth, answer, answer if right_task else oracle, right_task, route.recognised
            )
            gating = {"routing_accuracy": right_task, "rejected": not outcome.known}
            yield {**workload.measure(outcome), **gating}
        advance(len(batch))


def _prepare(predictor: Predictor, sample: Sample) -> Any:
    try:
        return predictor.workload.prepare(sample.load())
    except ExpertGateError as error:
        raise ExpertGateError(f"{sample.name}: {error}") from None


def _mean(rows: Iterable[Mapping[str, float]]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    count = 0
    for row in rows:
        count += 1
        for metric, value in row.items():
            totals[metric] += value
    if not count:
        raise ExpertGateError("There are no test samples. Add some.")
    return {metric: total / count for metric, total in totals.items()}
