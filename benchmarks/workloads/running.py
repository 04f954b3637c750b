"""Trains through the public API, or trains one expert directly with no store and no Ray."""

import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.tables import Row
from orchestrator import Ensemble
from orchestrator.learning.trainer import TrainingLoop
from orchestrator.progress import Progress, silent
from workloads.base import Data, Json, Plan, SavedExpert, Workload
from workloads.batching import in_process
from workloads.registry import find_workload


def learn_each(
    store: Path, workload: str, tasks: Mapping[str, Path], progress: Progress, **options: Any
) -> tuple[Ensemble, dict[str, Json]]:
    """Learn tasks in turn. Return the ensemble, and each task's record with its `seconds`."""
    ensemble, learned = Ensemble.create(store, workload=workload, progress=progress), {}
    with ensemble.connect():
        for name, data in tasks.items():
            start = time.perf_counter()
            [task] = ensemble.learn({name: data}, **options)
            learned[name] = {**task, "seconds": round(time.perf_counter() - start)}
    return ensemble, learned


def demo_rows(workload: str, scratch: Path, progress: Progress) -> list[Row]:
    """Learn the demo's tasks in turn, and return each one's test metrics."""
    tasks = find_workload(workload).demo(scratch / "data").tasks
    ensemble, learned = learn_each(scratch / "store", workload, tasks, progress)
    return [
        {"task": name} | {key: learned[name][key] for key in ("parent", "seconds")} | dict(metrics)
        for name, metrics in ensemble.evaluate(tasks)["tasks"].items()
    ]


@contextmanager
def cached(workload: Workload, data: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        workload.cache(Data(data), Path(folder), lambda _: None, in_process(workload))
        yield Path(folder)


def train_alone(workload: Workload, data: Path, plan: Plan) -> SavedExpert:
    with cached(workload, data) as folder:
        return workload.train(folder, plan, TrainingLoop(silent)).expert
