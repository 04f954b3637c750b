"""A Ray Train job whose workers train one expert after another, until it is stopped."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig

from orchestrator.data.scratch import CACHE_VARIABLE, cache_root, scratch_folder
from orchestrator.learning.cache_transfer import SharedCache
from orchestrator.learning.checkpoints import Checkpoint
from orchestrator.learning.process_group import process_group
from orchestrator.learning.trainer import TrainingLoop
from orchestrator.progress import Progress, begin, silent
from orchestrator.runtime.internals import TrainRun, could_not_start_workers
from orchestrator.runtime.mailbox import start_mailbox
from orchestrator.runtime.relay import Relay
from orchestrator.runtime.workers import Workers
from orchestrator.store.locations import PathOrUrl
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_workload
from workloads.base import Plan, Trained, Workload
from workloads.errors import ExpertGateError, first_line
from workloads.spelling import command_line_spelling

RETRIES: dict[str, Any] = {"max_failures": 3, "controller_failure_limit": 1}
"""Train would try for ever to start workers that have no room, and say nothing."""
STOP_SECONDS = 60


class Order(NamedTuple):
    """One expert to train."""

    cache: SharedCache
    plan: Plan
    checkpoint: Checkpoint


@dataclass(frozen=True)
class TrainJob:
    """The driver's handle on a running job."""

    run: TrainRun
    mailbox: Any
    relay: Relay

    def train(self, order: Order, progress: Progress) -> Trained | ExpertGateError | None:
        """Returns None if the workers' resources were lost, or were taken by another job."""
        reply = self.mailbox.submit.remote(pickle.dumps(order))
        with self.relay.receiving(progress):
            ready, _ = ray.wait([reply, self.run.ended])
        if reply in ready:
            outcome: Trained | ExpertGateError = pickle.loads(ray.get(reply))
            return outcome
        if could_not_start_workers(error := self.run.error()):
            return None
        cause = next(iter(getattr(error, "worker_failures", {}).values()), error)
        raise ExpertGateError(
            f"Ray Train failed ({first_line(cause)}). The task was not added. "
            f"Check free memory, and the space in {cache_root()} ({CACHE_VARIABLE}). "
            "Then run the command again.",
            "training_failed",
        ) from error


@contextmanager
def train_job(root: PathOrUrl, workers: Workers, progress: Progress) -> Iterator[TrainJob]:
    """Run a job for a block, once there is room for it. Its workers may still be starting."""
    with workers.available(progress), scratch_folder() as folder:
        mailbox, relay = start_mailbox(), Relay()
        run = TrainRun(
            _work,
            train_loop_config={
                "root": root,
                "workers": workers,
                "mailbox": mailbox,
                "relay": relay,
            },
            scaling_config=ScalingConfig(
                num_workers=workers.number,
                use_gpu=workers.gpu_share > 0,
                resources_per_worker=workers.demand.resources,
            ),
            # Train resumes any run whose name it finds, so each gets a folder of its own.
            run_config=RunConfig(
                name=folder.name, storage_path=str(folder), failure_config=FailureConfig(**RETRIES)
            ),
        )
        try:
            yield TrainJob(run, mailbox, relay)
        finally:
            run.stop(STOP_SECONDS)


def _work(config: dict[str, Any]) -> None:
    """Run in each Train worker. An ExpertGateError is a result, so that Train does not retry it."""
    config["workers"].configure_process()
    mailbox, number = config["mailbox"], 0
    with process_group() as rank, command_line_spelling(config["workers"].command_line):
        if rank == 0:
            config["relay"].forward_logs()
        progress: Progress = silent if rank else config["relay"].progress
        try:
            workload: Workload | ExpertGateError = load_workload(Store(config["root"]))
        except ExpertGateError as error:
            workload = error
        while True:
            number, order = ray.get(mailbox.take.remote(number))
            outcome = _train(workload, pickle.loads(order), progress)
            if rank == 0 or isinstance(outcome, ExpertGateError):
                ray.get(mailbox.reply.remote(pickle.dumps(outcome)))


def _train(
    workload: Workload | ExpertGateError, order: Order, progress: Progress
) -> Trained | ExpertGateError:
    if isinstance(workload, ExpertGateError):
        return workload
    begin(progress, "training the expert")
    try:
        with order.cache.opened() as folder:
            trainer = TrainingLoop(progress, checkpoint=order.checkpoint)
            return workload.train(folder, order.plan, trainer)
    except ExpertGateError as error:
        return error
