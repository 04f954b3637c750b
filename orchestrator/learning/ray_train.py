"""Trains an expert as a Ray Train job."""

import signal
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError

from orchestrator.data.scratch import CACHE_VARIABLE
from orchestrator.learning.cache_transfer import SharedCache, share_cache
from orchestrator.learning.checkpoints import Checkpoint, UncommittedExpert, digest_of
from orchestrator.learning.process_group import process_group
from orchestrator.learning.ray_tune import search
from orchestrator.learning.trainer import TrainingLoop
from orchestrator.progress import Progress, begin, silent
from orchestrator.runtime.internals import could_not_start_workers, torch_trainer
from orchestrator.runtime.relay import Relay
from orchestrator.runtime.workers import Workers
from orchestrator.store.locations import PathOrUrl
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_workload
from workloads.base import Plan, Trained
from workloads.errors import ExpertGateError, first_line
from workloads.spelling import command_line_spelling

RETRIES: dict[str, Any] = {"max_failures": 3, "controller_failure_limit": 1}
"""Train would try for ever to start workers that have no room, and say nothing."""


class RayTrain:
    """The `Train` of a cluster: Ray Tune picks among the plans, and Ray Train runs the winner."""

    def __init__(self, root: PathOrUrl, workers: Workers) -> None:
        self._root, self._workers = root, workers
        self._relay = Relay()

    @contextmanager
    def __call__(
        self, folder: Path, plans: Sequence[Plan], progress: Progress
    ) -> Iterator[tuple[Plan, Trained]]:
        """Provide the winning plan and its expert for a block, in which the caller commits them."""
        cache_digest = digest_of(folder)
        uncommitted = UncommittedExpert(self._root, cache_digest, plans)
        if found := uncommitted.load():
            begin(progress, "using the expert that an earlier run trained")
        best, trained = found or self._search_and_train(folder, cache_digest, plans, progress)
        try:
            yield plans[best], trained
        except BaseException:
            uncommitted.save(best, trained)
            raise
        uncommitted.discard()
        Checkpoint.of(self._root, cache_digest, plans[best]).discard()

    def _search_and_train(
        self, folder: Path, cache_digest: str, plans: Sequence[Plan], progress: Progress
    ) -> tuple[int, Trained]:
        with share_cache(folder) as cache:
            best = search(self._root, cache, plans, self._workers, progress) if plans[1:] else 0
            checkpoint = Checkpoint.of(self._root, cache_digest, plans[best])
            outcome = None
            while outcome is None:
                with self._workers.available(progress):
                    outcome = self._train(cache, plans[best], checkpoint, progress)
        if isinstance(outcome, ExpertGateError):
            checkpoint.discard()
            raise outcome
        return best, outcome

    def _train(
        self, cache: SharedCache, plan: Plan, checkpoint: Checkpoint, progress: Progress
    ) -> Trained | ExpertGateError | None:
        """Returns None if the workers' resources were lost, or were taken by another job."""
        workers = self._workers
        begin(progress, f"waiting for Ray Train to start {workers}")
        trainer = torch_trainer(
            _work,
            train_loop_config={
                "root": self._root,
                "cache": cache,
                "plan": [ray.put(plan)],  # by reference: Train copies and logs its config
                "checkpoint": checkpoint,
                "workers": workers,
                "relay": self._relay,
            },
            scaling_config=ScalingConfig(
                num_workers=workers.number,
                use_gpu=workers.gpu_share > 0,
                resources_per_worker=workers.demand.resources,
            ),
            # Train resumes any run whose name it finds, so each gets a folder of its own.
            run_config=RunConfig(
                name=cache.folder.name,
                storage_path=tempfile.mkdtemp(prefix="train-", dir=cache.folder),
                failure_config=FailureConfig(**RETRIES),
            ),
        )
        try:
            with self._relay.receiving(progress), _interruptible():
                outcome: Trained | ExpertGateError = trainer.fit().return_value
        except TrainingFailedError as error:
            if could_not_start_workers(error):
                return None
            cause = next(iter(getattr(error, "worker_failures", {}).values()), error)
            raise ExpertGateError(
                f"Ray Train failed ({first_line(cause)}). The task was not added. "
                f"Check free memory, and the space in {cache.folder.parent} ({CACHE_VARIABLE}). "
                "Then run the command again.",
                "training_failed",
            ) from error
        return outcome


@contextmanager
def _interruptible() -> Iterator[None]:
    """Turn Train's handling of Ctrl-C, which exits the process, back into KeyboardInterrupt."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit:
        raise KeyboardInterrupt from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)


def _work(config: dict[str, Any]) -> Trained | ExpertGateError:
    """Run in each Train worker. An ExpertGateError is returned, so that Train does not retry it."""
    config["workers"].configure_process()
    with process_group() as rank, command_line_spelling(config["workers"].command_line):
        if rank == 0:
            config["relay"].forward_logs()
        progress: Progress = silent if rank else config["relay"].progress
        begin(progress, "training the expert")
        try:
            workload = load_workload(Store(config["root"]))
            [plan] = ray.get(config["plan"])
            with config["cache"].opened() as folder:
                return workload.train(
                    folder, plan, TrainingLoop(progress, checkpoint=config["checkpoint"])
                )
        except ExpertGateError as error:
            return error
