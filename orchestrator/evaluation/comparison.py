"""Sets the results of one version of a store beside those of another, on the same samples."""

from statistics import fmean

from orchestrator.evaluation.metrics import Evaluation
from orchestrator.schemas import ClassComparison, Comparison, TaskComparison, TaskMetrics
from workloads.errors import ExpertGateError
from workloads.spelling import option

ROUNDING = 1e-9


def compare(evaluation: Evaluation, baseline: Evaluation, max_drop: float | None) -> Comparison:
    """Compare each task that both versions have, on the classes that both know."""
    now, then = evaluation.metrics()["tasks"], baseline.metrics()["tasks"]
    tasks: dict[str, TaskComparison] = {}
    for name, before in then.items():
        own: TaskComparison = {"before": before, "after": now[name]}
        if classes := _compare_classes(now[name], before):
            drop = fmean(
                [each["drop"] for each in classes.values()],
                [each["support"] for each in classes.values()],
            )
            own |= {"drop": drop, "classes": classes}
        elif "accuracy" in before and "classes" not in before:
            own["drop"] = before["accuracy"] - now[name]["accuracy"]
        tasks[name] = own
    drops = {name: own["drop"] for name, own in tasks.items() if "drop" in own}
    if max_drop is not None and not drops:
        raise ExpertGateError(
            f"No task here has an accuracy in both versions, so {option('max_drop')} would check "
            "nothing. Give test data that both versions know, or leave it out.",
            "invalid_option",
        )
    limit = float("inf") if max_drop is None else max_drop + ROUNDING
    return {
        "version": baseline.snapshot.version.number,
        "tasks": tasks,
        "failed": [name for name, drop in drops.items() if drop > limit],
    }


def _compare_classes(now: TaskMetrics, before: TaskMetrics) -> dict[str, ClassComparison]:
    recalls = {name: own["recall"] for name, own in now.get("classes", {}).items()}
    return {
        name: {
            "before": own["recall"],
            "after": recalls[name],
            "drop": own["recall"] - recalls[name],
            "support": own["support"],
        }
        for name, own in before.get("classes", {}).items()
        if own["support"]
    }
