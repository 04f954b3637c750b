"""Runs a function over batches of samples on the cluster, with Ray Data."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray import cloudpickle

from orchestrator.progress import Progress
from orchestrator.runtime.cluster import silenced_logs
from orchestrator.runtime.errors import raise_remote
from orchestrator.runtime.workers import Workers
from workloads.base import Sample
from workloads.errors import ExpertGateError, first_line
from workloads.spelling import command_line_spelling

ROUND_BYTES = 1 << 30
"""How much input is sent out at once. Each such round starts new workers."""


def map_batches[S, T](
    workers: Workers,
    progress: Progress,
    setup: Callable[[], S],
    work: Callable[[S, Sequence[Sample]], T],
    batches: Iterable[Sequence[Sample]],
) -> Iterator[T]:
    """Yield `work(state, batch)` for each batch in order, where each worker makes `state` by
    `setup`.

    Samples are read here and sent as bytes, so only this process need see the data.
    """
    os.environ.setdefault("RAY_DATA_USAGE_DISABLED", "1")  # or it polls for a Prometheus server
    pickled = (cloudpickle.dumps(list(map(_portable, batch))) for batch in batches)
    while blocks := _round(pickled):
        number = min(workers.number, len(blocks))
        with ray.data.DataContext.current(_quiet_and_ordered()):
            results = ray.data.from_blocks(blocks).map_batches(
                _Worker,
                fn_constructor_args=(workers, setup, work),
                batch_size=1,
                batch_format="pyarrow",
                compute=ray.data.ActorPoolStrategy(size=number),
                num_cpus=workers.cpus,
                num_gpus=workers.gpu_share,
            )
        try:
            # Silenced again, since importing Ray Data gives its logger new handlers.
            with workers.available(progress), silenced_logs():
                for row in results.iter_rows():
                    if isinstance(result := cloudpickle.loads(row["pickled"]), ExpertGateError):
                        raise result
                    yield result
        except ray.exceptions.RayError as error:
            raise_remote(error, "Ray Data failed", "Check that every node is up, and try again.")


class _Worker:
    def __init__(self, workers: Workers, setup: Callable[[], Any], work: Callable[..., Any]):
        workers.configure_process()
        self._workers, self._work = workers, partial(work, setup())

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        for batch in block["pickled"].to_pylist():
            try:
                with command_line_spelling(self._workers.command_line):
                    result = self._work(cloudpickle.loads(batch))
            except ExpertGateError as error:
                result = error
            yield _block(cloudpickle.dumps(result))


def _round(pickled: Iterator[bytes]) -> list[pa.Table]:
    """Take about ROUND_BYTES of pickled batches, each as a block of one row."""
    blocks, size = [], 0
    while size < ROUND_BYTES and (batch := next(pickled, None)):
        blocks.append(_block(batch))
        size += len(batch)
    return blocks


def _block(batch: bytes) -> pa.Table:
    return pa.table({"pickled": pa.array([batch], pa.large_binary())})


def _portable(sample: Sample) -> Sample:
    """Read a sample, so that it can be sent to a node that lacks its file."""
    try:
        loaded = sample.load()
        content = loaded.read_bytes() if isinstance(loaded, Path) else loaded
    except ExpertGateError as error:
        return Sample.failing(sample.name, error)
    except OSError as error:
        cause = f"The file cannot be read ({first_line(error)}). Replace it with an undamaged copy."
        return Sample.failing(sample.name, ExpertGateError(cause))
    return replace(sample, load=lambda: content)


def _quiet_and_ordered() -> ray.data.DataContext:
    context = ray.data.DataContext.get_current().copy()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_options.preserve_order = True
    return context
