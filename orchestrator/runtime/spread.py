"""Runs a function over batches of samples on the cluster, with Ray Data."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import ray
import ray.data
from ray import cloudpickle

from orchestrator.runtime.cluster import hushed
from orchestrator.runtime.faults import raise_remote
from orchestrator.runtime.workers import Workers
from workloads.base import Sample
from workloads.errors import ExpertGateError, first_line

S = TypeVar("S")
T = TypeVar("T")

ROUND_BYTES = 1 << 30
"""Inputs that are sent out at once. Each round starts its workers anew."""


def spread(
    workers: Workers,
    setup: Callable[[], S],
    work: Callable[[S, Sequence[Sample]], T],
    batches: Iterable[Sequence[Sample]],
) -> Iterator[T]:
    """`work(setup(), batch)` for each batch, in order. Only this process need see the data."""
    os.environ.setdefault("RAY_DATA_USAGE_DISABLED", "1")  # or it polls for a Prometheus server
    parcels = (cloudpickle.dumps(list(map(_portable, batch))) for batch in batches)
    while blocks := _round(parcels):
        number = min(workers.number, len(blocks))
        with ray.data.DataContext.current(_quiet_and_ordered()):
            results = ray.data.from_blocks(blocks).map_batches(
                _Worker,
                fn_constructor_args=(workers, setup, work),
                batch_size=1,
                batch_format="pyarrow",
                compute=ray.data.ActorPoolStrategy(size=number),
                num_cpus=workers.cpus,
                num_gpus=workers.resources.get("GPU", 0),
            )
        try:
            with hushed():  # again, since importing Ray Data gives its logger new handlers
                for row in results.iter_rows():
                    if isinstance(result := cloudpickle.loads(row["parcel"]), ExpertGateError):
                        raise result
                    yield result
        except ray.exceptions.RayError as error:
            raise_remote(error, "Ray Data failed", "Check that every node is up, and try again.")


class _Worker:
    def __init__(self, workers: Workers, setup: Callable[[], Any], work: Callable[..., Any]):
        workers.settle_in()
        self._work = partial(work, setup())

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        for parcel in block["parcel"].to_pylist():
            try:
                result = self._work(cloudpickle.loads(parcel))
            except ExpertGateError as error:
                result = error
            yield _block(cloudpickle.dumps(result))


def _round(parcels: Iterator[bytes]) -> list[pa.Table]:
    blocks, size = [], 0
    while size < ROUND_BYTES and (parcel := next(parcels, None)):
        blocks.append(_block(parcel))
        size += len(parcel)
    return blocks


def _block(parcel: bytes) -> pa.Table:
    return pa.table({"parcel": pa.array([parcel], pa.large_binary())})


def _portable(sample: Sample) -> Sample:
    try:
        loaded = sample.load()
        content = loaded.read_bytes() if isinstance(loaded, Path) else loaded
    except ExpertGateError as error:
        return Sample.failing(sample.name, error)
    except OSError as error:
        cause = f"The file cannot be read ({first_line(error)}). Replace it with a sound copy."
        return Sample.failing(sample.name, ExpertGateError(cause))
    return replace(sample, load=lambda: content)


def _quiet_and_ordered() -> ray.data.DataContext:
    context = ray.data.DataContext.get_current().copy()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_options.preserve_order = True
    return context
