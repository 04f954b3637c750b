"""Searches the ways to train an expert with Ray Tune."""

import io
import logging
import uuid
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler

from orchestrator.learning.cache_transfer import SharedCache
from orchestrator.learning.trainer import TrainingLoop
from orchestrator.progress import Progress, begin, silent
from orchestrator.runtime.environment import environment
from orchestrator.runtime.errors import raise_remote
from orchestrator.runtime.workers import Workers
from orchestrator.store.locations import PathOrUrl
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_workload
from workloads.base import Advance, Plan
from workloads.spelling import command_line_spelling

log = logging.getLogger(__name__)

GRACE_EPOCHS = 3
"""Tuned blocks often validate worse at first than they did untouched."""


def search(
    root: PathOrUrl, cache: SharedCache, plans: Sequence[Plan], workers: Workers, progress: Progress
) -> int:
    """Try each plan on the same cache, with one worker each, and return the index of the best."""
    trial = tune.with_parameters(_trial, root=root, cache=cache, plans=plans, workers=workers)
    tuner = tune.Tuner(
        tune.with_resources(trial, workers.demand.resources),
        param_space={"plan": tune.grid_search(range(len(plans)))},
        tune_config=tune.TuneConfig(
            metric="score",
            mode="max",
            scheduler=ASHAScheduler(max_t=10**6, grace_period=GRACE_EPOCHS, reduction_factor=2),
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            name=f"search-{uuid.uuid4().hex}",
            storage_path=str(cache.folder),
            verbose=0,
            callbacks=[_Counter(begin(progress, "searching with Ray Tune", len(plans)))],
            failure_config=tune.FailureConfig(fail_fast=True),
        ),
    )
    # Tune would take Ctrl-C as a request for the best so far, and write TensorBoard logs.
    # It prints tables to standard output even at verbose=0.
    quiet = {"TUNE_DISABLE_SIGINT_HANDLER": "1", "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1"}
    one = workers._replace(number=1, padded_gpus=0)
    with one.available(progress), environment(**quiet), redirect_stdout(io.StringIO()):
        results: Any = tuner.fit()
    if results.errors:
        raise_remote(
            results.errors[0],
            "A trial failed",
            "The task was not added. "
            "Check the memory and disk space that are free, and run the command again.",
            "training_failed",
        )
    finished = [result for result in results if result.metrics.get("finished")]
    best = max(finished, key=lambda result: (result.metrics["score"], -result.config["plan"]))
    for result in results:
        log.info("Plan %d scored %s", result.config["plan"], result.metrics.get("score"))
    return int(best.config["plan"])


class _Counter(tune.Callback):
    def __init__(self, advance: Advance) -> None:
        self._advance = advance

    def __reduce__(self) -> tuple[Any, ...]:
        return tune.Callback, ()  # Tune pickles its callbacks, and a terminal cannot be pickled

    def on_trial_complete(self, *_: Any, **__: Any) -> None:
        self._advance(1)


def _trial(
    config: dict[str, int],
    root: PathOrUrl,
    cache: SharedCache,
    plans: Sequence[Plan],
    workers: Workers,
) -> None:
    workers.configure_process()

    def report(score: float) -> None:
        if config["plan"] > 0:  # the first plan is the default, which must finish to be beaten
            tune.report({"score": score})

    workload = load_workload(Store(root))
    with cache.opened() as folder, command_line_spelling(workers.command_line):
        plan = replace(plans[config["plan"]], family=None)  # no plan varies the family's update
        trained = workload.train(folder, plan, TrainingLoop(silent, report))
    tune.report({"score": trained.score, "finished": True})
