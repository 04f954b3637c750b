"""One call of `learn`: every check that can be made first, then one task after another."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from orchestrator.context import Context
from orchestrator.data import concerning
from orchestrator.learning.options import LearnOptions
from orchestrator.learning.replacement import Confirm, check_replacement
from orchestrator.progress import begin
from orchestrator.staging import staged
from orchestrator.store.records import Task
from orchestrator.store.store import Store
from workloads.base import Json, Plan
from workloads.registry import DEFAULT_WORKLOAD, find_workload


def learn_all(
    context: Context, sources: dict[str, Any], options: LearnOptions, confirm: Confirm
) -> Iterator[Json]:
    context.check_changeable()
    exists, progress = Store.exists(context.location), context.progress
    old = _old_tasks(context, sources, options) if exists else {}
    if not exists:
        Store.check_vacant(context.location)
    options.check(old.keys() - sources.keys())
    # One worker always fits, so in that case a fault in the data need not wait for Ray.
    demanding = options.workers > 1 or options.gpu
    workload = find_workload(context.store.manifest.workload if exists else DEFAULT_WORKLOAD)
    with (
        context.room_for(options.workers, options.gpu) if demanding else nullcontext(),
        staged(workload, options, progress) as staging,
    ):
        data, surveys = {}, {}
        for name, source in sources.items():
            with concerning(name):
                data[name] = staging.local(source, options.skip_unreadable)
                advance = begin(progress, f"{name}: checking the data")
                surveys[name] = workload.survey(data[name], advance)
        for name in filter(old.__contains__, sources):
            check_replacement(old[name], surveys[name], confirm)
        if not exists:
            context.found(DEFAULT_WORKLOAD, {})
        context.workload.check(Plan(depth=options.depth, options=options.options))

        with context.gate_pool() as gates:
            from orchestrator.learning.clustered import learner_on_ray

            learner = learner_on_ray(context.store, context.workload, gates, options, progress)
            for name, survey in surveys.items():
                with concerning(name):
                    told = replace(survey, notes=list(map(staging.original, survey.notes)))
                    task = learner.learn(name, data[name], options, told, old.get(name))
                skipped = {"skipped": list(map(staging.original, survey.skipped))}
                yield task.describe() | (skipped if options.skip_unreadable else {})


def _old_tasks(
    context: Context, sources: dict[str, Any], options: LearnOptions
) -> Mapping[str, Task]:
    snapshot = context.snapshot()
    for name in () if options.replace else sources:
        snapshot.check_free(name)
    return snapshot.tasks
