"""`learn` without Ray, for benchmarks that make many stores. The results are the same."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.accuracy.streams import IMAGE_SIZE, Stream
from orchestrator import Ensemble
from orchestrator.context import Context
from orchestrator.learning.backends import local_backend
from orchestrator.learning.options import LearnOptions
from orchestrator.learning.pipeline import learn_tasks
from orchestrator.progress import Progress, silent
from orchestrator.schemas import Metrics, TaskRecord
from orchestrator.store.locations import PathOrUrl
from orchestrator.store.store import Store


def learn(
    root: PathOrUrl, stream: Stream, progress: Progress = silent, **options: Any
) -> list[TaskRecord]:
    """Learn the tasks, in a new store if there is none."""
    if not Store.exists(root):
        Ensemble.create(root, image_size=IMAGE_SIZE)
    return learn_sources(root, {name: t.train for name, t in stream.items()}, progress, **options)


def learn_sources(
    root: PathOrUrl, sources: Mapping[str, Any], progress: Progress = silent, **options: Any
) -> list[TaskRecord]:
    """Learn data of any workload, and agree to any loss."""
    context, parsed = Context(root, progress=progress), LearnOptions(**options)
    tasks = learn_tasks(context, sources, parsed, lambda _: True, start_backend=local_backend)
    return list(tasks)


def evaluate(root: Path, stream: Stream) -> Metrics:
    return Ensemble.open(root).evaluate({name: task.test for name, task in stream.items()})
