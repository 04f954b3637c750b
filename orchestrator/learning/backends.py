"""Where learning runs: on a Ray cluster or, for tests and benchmarks, in this process.

Ray and torch take seconds to import, so each backend imports them when it starts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from orchestrator.context import Context
from orchestrator.learning.options import LearnOptions
from orchestrator.progress import Progress
from orchestrator.store.store import Store
from workloads.base import Mapper, Plan, Trained
from workloads.batching import in_process

if TYPE_CHECKING:
    from orchestrator.gating.routes import Gates

Train = Callable[[Path, Sequence[Plan], Progress], AbstractContextManager[tuple[Plan, Trained]]]
"""Trains an expert on a cache folder by the best of the plans, and provides both for a block.

Commit the expert inside the block. If the commit fails, it need not be trained again.
"""


class Backend(NamedTuple):
    """Where a Learner scores gates, extracts features and trains."""

    gates: Gates
    """Scores the old gates."""
    mapper: Mapper
    """Extracts features."""
    train: Train


StartBackend = Callable[[Context, LearnOptions], AbstractContextManager[Backend]]


@contextmanager
def ray_backend(context: Context, options: LearnOptions) -> Iterator[Backend]:
    """Use the gate actors, Ray Data and Ray Train."""
    with (
        context.workers(options.workers, options.gpu) as workers,
        context.gate_pool(workers.gpu_share > 0) as gates,
    ):
        from orchestrator.learning.ray_train import RayTrain
        from orchestrator.store.tensors import load_workload

        root, mapper = context.store.root, in_process(context.workload)
        # Starting Ray Data takes seconds, so it is used only if it brings more than we have here.
        if workers.number > 1 or (workers.uses_gpu and not context.has_gpu):
            from orchestrator.runtime.ray_data import map_batches

            mapper = partial(
                map_batches, workers, context.progress, lambda: load_workload(Store(root))
            )
        yield Backend(gates, mapper, RayTrain(root, workers))


@contextmanager
def local_backend(context: Context, options: LearnOptions) -> Iterator[Backend]:
    """Do everything in this process, by the default plan alone and with no checkpoints."""
    from orchestrator.learning.trainer import TrainingLoop

    @contextmanager
    def train(
        folder: Path, plans: Sequence[Plan], progress: Progress
    ) -> Iterator[tuple[Plan, Trained]]:
        [plan] = plans
        yield plan, context.workload.train(folder, plan, TrainingLoop(progress))

    yield Backend(context.local_gates, in_process(context.workload), train)
