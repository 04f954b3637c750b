"""One call of `learn`: every check that can be made first, then one task after another."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from orchestrator.context import Context
from orchestrator.data import concerning
from orchestrator.learning.consent import Confirm, check_replacement
from orchestrator.learning.options import LearnOptions
from orchestrator.progress import begin
from orchestrator.staging import Staging, staged
from orchestrator.store.records import Task
from orchestrator.store.store import Store
from workloads.base import Data, Json, Plan, Survey, Workload
from workloads.errors import ExpertGateError
from workloads.fingerprint import fingerprint_files
from workloads.registry import DEFAULT_WORKLOAD, find_workload

Warn = Callable[[str, str], None]
"""Given a task's name and a note on its data, before any training."""


def learn_all(
    context: Context, sources: dict[str, Any], options: LearnOptions, confirm: Confirm, warn: Warn
) -> Iterator[Json]:
    """A task that the store already has, from the same data, is given as `unchanged`."""
    context.check_changeable()
    if not (exists := Store.exists(context.location)):
        with _unless_created(context):
            Store.check_vacant(context.location)
    old: Mapping[str, Task] = context.snapshot().tasks if exists else {}
    for name in () if options.replace else old.keys() & sources.keys():
        if not old[name].details.get("fingerprint"):
            context.snapshot().check_free(name)
    options.check(old.keys() - sources.keys())

    with ExitStack() as stack:
        # One worker always fits, so in that case a fault in the data need not wait for Ray.
        if options.workers > 1 or options.gpu:
            stack.enter_context(context.room_for(options.workers, options.gpu))
        workload = find_workload(context.store.manifest.workload if exists else DEFAULT_WORKLOAD)
        staging = stack.enter_context(staged(workload, options, context.progress))
        data, surveys = {}, {}
        for name, source in sources.items():
            with concerning(name):
                data[name] = staging.local(source, options.skip_unreadable)
                surveys[name] = _survey(context, name, workload, data[name], staging)
        unchanged = _check_names(context, old, surveys, options, confirm)
        if not exists:
            with _unless_created(context):
                context.found(DEFAULT_WORKLOAD, {})
        if surveys.keys() - unchanged:
            context.workload.check(Plan(depth=options.depth, options=options.options))
            for name, survey in surveys.items():
                for note in () if name in unchanged else survey.notes:
                    warn(name, note)
            gates = stack.enter_context(context.gate_pool())
            from orchestrator.learning.clustered import learner_on_ray

            learner = learner_on_ray(
                context.store, context.workload, gates, options, context.progress, confirm
            )

        for name, survey in surveys.items():
            if name in unchanged:
                yield old[name].describe() | {"unchanged": True}
                continue
            with concerning(name):
                task = learner.learn(name, data[name], options, survey, old.get(name))
            yield task.describe() | ({"skipped": survey.skipped} if options.skip_unreadable else {})


@contextmanager
def _unless_created(context: Context) -> Iterator[None]:
    """Another `learn` may create the store first. That one will do as well."""
    try:
        yield
    except ExpertGateError:
        if (
            not Store.exists(context.location)
            or context.store.manifest.workload != DEFAULT_WORKLOAD
        ):
            raise


def _survey(
    context: Context, name: str, workload: type[Workload], data: Data, staging: Staging
) -> Survey:
    """The workload's, with a fingerprint, and with files named as the user knows them."""
    survey = workload.survey(data, begin(context.progress, f"{name}: checking the data"))
    return replace(
        survey,
        skipped=list(map(staging.original, survey.skipped)),
        notes=list(map(staging.original, survey.notes)),
        fingerprint=survey.fingerprint or fingerprint_files(data),
    )


def _check_names(
    context: Context,
    old: Mapping[str, Task],
    surveys: Mapping[str, Survey],
    options: LearnOptions,
    confirm: Confirm,
) -> set[str]:
    """Refuse, or ask about, each name that is taken. Gives those whose data is as it was."""
    unchanged = set()
    for name in filter(old.__contains__, surveys):
        if options.replace:
            check_replacement(old[name], surveys[name], confirm)
        elif surveys[name].fingerprint == old[name].details["fingerprint"]:
            unchanged.add(name)
        else:
            context.snapshot().check_free(name)
    return unchanged
