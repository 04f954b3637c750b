"""Trains an expert as a Ray Train job."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import ray
import torch
from ray.train import RunConfig, ScalingConfig
from ray.train.backend import BackendConfig
from ray.train.torch import TorchTrainer
from ray.train.v2.api.exceptions import TrainingFailedError
from ray.util.queue import Queue

from orchestrator.learning.loop import Loop
from orchestrator.learning.search import search
from orchestrator.progress import Progress, begin
from orchestrator.runtime.cluster import worker_resources
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_workload
from workloads.base import Plan, Trained
from workloads.errors import ExpertGateError, first_line


class TrainJobs:
    """A `Train` for one store. Ray Tune picks among plans, and a TorchTrainer runs the one."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._resources = worker_resources()
        self._steps = Queue(actor_options={"num_cpus": 0})

    def __call__(
        self, folder: Path, plans: Sequence[Plan], progress: Progress
    ) -> tuple[Plan, Trained]:
        plan = plans[search(self._root, folder, plans, progress) if len(plans) > 1 else 0]
        return plan, self._train(folder, plan, progress)

    def _train(self, folder: Path, plan: Plan, progress: Progress) -> Trained:
        begin(progress, "starting Ray Train")
        trainer: Any = _Trainer(  # Ray annotates Train V1, but runs V2
            _work,  # type: ignore[arg-type]
            train_loop_config={
                "root": self._root,
                "folder": folder,
                "plan": [ray.put(plan)],  # by reference: Train copies and logs its config
                "threads": int(self._resources["CPU"]),
                "steps": self._steps,
            },
            scaling_config=ScalingConfig(
                use_gpu="GPU" in self._resources, resources_per_worker=self._resources
            ),
            # Train resumes any run whose name it finds, so each gets a folder of its own.
            run_config=RunConfig(name=folder.name, storage_path=str(folder / "train")),
        )
        # One worker has no use for torch's process group, whose rendezvous would listen on every
        # interface. This also spares Train's controller the seconds that importing torch takes.
        trainer.backend_config = BackendConfig()
        try:
            with self._relaying(progress), _interruptible():
                outcome: Trained | ExpertGateError = trainer.fit().return_value
        except TrainingFailedError as error:
            cause = next(iter(getattr(error, "worker_failures", {}).values()), error)
            raise ExpertGateError(
                f"Ray Train failed ({first_line(cause)}). The task was not added. "
                "Check the memory and disk space that are free, and run the command again."
            ) from error
        if isinstance(outcome, ExpertGateError):
            raise outcome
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
    torch.set_num_threads(config["threads"])
    progress: Progress = config["steps"].put
    begin(progress, "training the expert")
    try:
        workload = load_workload(Store(config["root"]))
        [plan] = ray.get(config["plan"])
        return workload.train(config["folder"], plan, Loop(progress))
    except ExpertGateError as error:
        return error
