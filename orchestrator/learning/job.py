"""Trains an expert as a Ray Train job."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.backend import BackendConfig
from ray.train.torch import TorchTrainer
from ray.train.v2.api.exceptions import TrainingFailedError
from ray.util.queue import Queue

from orchestrator.learning.checkpoints import Checkpoint, Uncommitted, digest_of
from orchestrator.learning.loop import Loop
from orchestrator.learning.parcel import Parcel, sent
from orchestrator.learning.search import search
from orchestrator.learning.team import teamed
from orchestrator.progress import Progress, begin, silent
from orchestrator.runtime.nodes import here, pinned
from orchestrator.runtime.workers import Workers
from orchestrator.scratch import VARIABLE
from orchestrator.store.places import Place
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_workload
from workloads.base import Plan, Trained
from workloads.errors import ExpertGateError, first_line

RESTARTS = 3


class TrainJobs:
    """A `Train` for one store. Ray Tune picks among plans, and a TorchTrainer runs the one."""

    def __init__(self, root: Place, workers: Workers) -> None:
        self._root, self._workers = root, workers
        self._steps = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": pinned(here())})

    @contextmanager
    def __call__(
        self, folder: Path, plans: Sequence[Plan], progress: Progress
    ) -> Iterator[tuple[Plan, Trained]]:
        data = digest_of(folder)
        uncommitted = Uncommitted(self._root, data, plans)
        if found := uncommitted.load():
            begin(progress, "using the expert that an earlier run trained")
        best, trained = found or self._search_and_train(folder, data, plans, progress)
        try:
            yield plans[best], trained
        except BaseException:
            uncommitted.save(best, trained)
            raise
        uncommitted.discard()
        Checkpoint.of(self._root, data, plans[best]).discard()

    def _search_and_train(
        self, folder: Path, data: str, plans: Sequence[Plan], progress: Progress
    ) -> tuple[int, Trained]:
        with sent(folder) as cache:
            best = search(self._root, cache, plans, self._workers, progress) if plans[1:] else 0
            checkpoint = Checkpoint.of(self._root, data, plans[best])
            outcome = self._train(cache, plans[best], checkpoint, progress)
        if isinstance(outcome, ExpertGateError):
            checkpoint.discard()
            raise outcome
        return best, outcome

    def _train(
        self, cache: Parcel, plan: Plan, checkpoint: Checkpoint, progress: Progress
    ) -> Trained | ExpertGateError:
        workers = self._workers
        begin(progress, f"waiting for Ray Train to start {workers}")
        trainer: Any = _Trainer(  # Ray annotates Train V1, but runs V2
            _work,  # type: ignore[arg-type]
            train_loop_config={
                "root": self._root,
                "cache": cache,
                "plan": [ray.put(plan)],  # by reference: Train copies and logs its config
                "checkpoint": checkpoint,
                "workers": workers,
                "steps": self._steps,
            },
            scaling_config=ScalingConfig(
                num_workers=workers.number,
                use_gpu=workers.gpu,
                resources_per_worker=workers.resources,
            ),
            # Train resumes any run whose name it finds, so each gets a folder of its own.
            run_config=RunConfig(
                name=cache.folder.name,
                storage_path=str(cache.folder / "train"),
                failure_config=FailureConfig(max_failures=RESTARTS),
            ),
        )
        # Workers form their own group. This spares the controller the import of torch, too.
        trainer.backend_config = BackendConfig()
        try:
            with self._relaying(progress), _interruptible():
                outcome: Trained | ExpertGateError = trainer.fit().return_value
        except TrainingFailedError as error:
            cause = next(iter(getattr(error, "worker_failures", {}).values()), error)
            raise ExpertGateError(
                f"Ray Train failed ({first_line(cause)}). The task was not added. "
                f"Check the free memory, and the space in {cache.folder.parent} ({VARIABLE}). "
                "Then run the command again."
            ) from error
        return outcome

    @contextmanager
    def _relaying(self, progress: Progress) -> Iterator[None]:
        def relay() -> None:
            with suppress(ray.exceptions.RayError):
                for step in iter(self._steps.get, None):
                    progress(step)

        thread = threading.Thread(target=relay, daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._steps.put(None)
            thread.join()


class _Trainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        """Train's cleaner needs the dashboard. With none, it only holds each job up for 12 s."""
        callbacks: list[Any] = super()._create_default_callbacks()  # type: ignore[misc]
        if ray._private.worker.get_dashboard_url():
            return callbacks
        return [c for c in callbacks if type(c).__name__ != "PlacementGroupCleanerCallback"]


@contextmanager
def _interruptible() -> Iterator[None]:
    """`fit` takes over Ctrl-C for good, and answers it by aborting the job and exiting."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit:
        raise KeyboardInterrupt from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)


def _work(config: dict[str, Any]) -> Trained | ExpertGateError:
    """The body of the Train worker. A refusal is a result, not a fault for Train to report."""
    config["workers"].settle_in()
    with teamed() as rank:
        progress: Progress = silent if rank else config["steps"].put
        begin(progress, "training the expert")
        try:
            workload = load_workload(Store(config["root"]))
            [plan] = ray.get(config["plan"])
            with config["cache"].opened() as folder:
                return workload.train(folder, plan, Loop(progress, checkpoint=config["checkpoint"]))
        except ExpertGateError as error:
            return error
