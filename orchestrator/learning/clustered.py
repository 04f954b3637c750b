"""A Learner whose feature extraction and training run on the cluster."""

from functools import partial

import torch

from orchestrator.gating.routing import Gates
from orchestrator.learning.algorithm import Learner
from orchestrator.learning.consent import Confirm
from orchestrator.learning.job import TrainJobs
from orchestrator.learning.options import LearnOptions
from orchestrator.progress import Progress
from orchestrator.runtime.nodes import attainable
from orchestrator.runtime.workers import plan_workers
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_workload
from workloads.base import Workload


def learner_on_ray(
    store: Store,
    workload: Workload,
    gates: Gates,
    options: LearnOptions,
    progress: Progress,
    confirm: Confirm,
) -> Learner:
    workers, root = plan_workers(options.workers, options.gpu, attainable()), store.root
    mapper = None
    # Starting Ray Data takes seconds, so it has to bring more than this process has.
    if workers.number > 1 or (workers.gpu and not torch.cuda.is_available()):
        from orchestrator.runtime.spread import spread

        mapper = partial(spread, workers, lambda: load_workload(Store(root)))
    return Learner(store, workload, gates, TrainJobs(root, workers), progress, mapper, confirm)
