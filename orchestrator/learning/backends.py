"""Where learning runs: on a Ray cluster or, for tests and benchmarks, in this process.

Ray and torch take seconds to import, so each backend imports them when it starts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from functools import cache, partial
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
    from orchestrator.learning.ray_train import RayTrain
    from orchestrator.runtime.workers import Workers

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
    """Use Ray Train for gradient descent and, on a cluster, the gate actors and Ray Data too.

    A private Ray is not waited for until an expert needs it.
    """
    with ExitStack() as stack:
        gates: Gates = context.local_gates
        mapper = in_process(context.workload)

        @cache
        def workers() -> Workers:
            return stack.enter_context(context.workers(options.workers, options.gpu))

        @cache
        def ray_train() -> RayTrain:
            from orchestrator.learning.ray_train import RayTrain

            return stack.enter_context(closing(RayTrain(context.store.root, workers())))

        def train(
            folder: Path, plans: Sequence[Plan], progress: Progress
        ) -> AbstractContextManager[tuple[Plan, Trained]]:
            if len(plans) == 1 and (solved := context.workload.solve(folder, plans[0])):
                return nullcontext((plans[0], solved))
            return ray_train()(folder, plans, progress)

        if context.is_on_ray:
            gates = stack.enter_context(context.gate_pool(workers().gpu_share > 0))
            mapper = _mapper(context, workers()) or mapper
        elif options.depth and options.tune == 1:
            ray_train().start(context.progress)
        elif options.depth is None and not options.extend:
            stack.enter_context(context.starting_ray())
        yield Backend(gates, mapper, train)


def _mapper(context: Context, workers: Workers) -> Mapper | None:
    """Starting Ray Data takes seconds, so it is used only if it brings more than we have here."""
    if workers.number == 1 and (context.has_gpu or not workers.uses_gpu):
        return None
    from orchestrator.runtime.ray_data import map_batches
    from orchestrator.store.tensors import load_workload

    root = context.store.root
    return partial(map_batches, workers, context.progress, lambda: load_workload(Store(root)))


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
