"""Accuracy on one large task, at the batch of one CPU worker and at that of a GPU."""

from collections.abc import Sequence
from pathlib import Path
from unittest import mock

from benchmarks.accuracy.in_process import evaluate, learn
from benchmarks.accuracy.streams import cifar
from benchmarks.tables import Tables
from orchestrator.progress import Progress
from workloads.classifier import tuning
from workloads.classifier.batch_size import BASE_BATCH, MAX_GPU_BATCH

CAPACITIES = (BASE_BATCH, MAX_GPU_BATCH)


def batch_size(
    data: Path, folder: Path, progress: Progress, capacities: Sequence[int] = CAPACITIES
) -> Tables:
    """One process stands for all the workers, whose mean gradient is that of the whole batch."""
    stream, rows = {"cifar": cifar(data)}, []
    for capacity in capacities:
        with mock.patch.object(tuning, "device_batch", return_value=capacity):
            [task] = learn(store := folder / str(capacity), stream, progress)
        rows.append(
            {
                "images that the workers can take": capacity,
                "validation accuracy": task["validation_accuracy"],
                "test accuracy": evaluate(store, stream)["accuracy"],
            }
        )
    return {"Batch size": rows}
