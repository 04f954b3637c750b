"""One call of `learn`: check everything that can be checked, then learn each task in turn."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from orchestrator.context import Context
from orchestrator.data.naming import UNNAMED, about_task
from orchestrator.data.staging import Staging, staged
from orchestrator.learning.backends import StartBackend, ray_backend
from orchestrator.learning.classes import check_enough, extensions_for
from orchestrator.learning.confirmation import (
    Confirm,
    check_extension,
    check_recorrection,
    check_replacement,
    decline,
    listed,
)
from orchestrator.learning.options import LearnOptions
from orchestrator.progress import begin
from orchestrator.schemas import TaskRecord
from orchestrator.store.records import Task
from orchestrator.store.store import Store
from orchestrator.store.versions import Snapshot, Version
from workloads.base import Data, Plan, Survey, Workload
from workloads.errors import ExpertGateError
from workloads.fingerprint import fingerprint_files
from workloads.registry import DEFAULT_WORKLOAD, find_workload
from workloads.spelling import command, option

if TYPE_CHECKING:
    from orchestrator.learning.learner import Learned, NewTask

log = logging.getLogger(__name__)

Warn = Callable[[str, str], None]
"""A callback that is given a task's name and a warning about its data, before any training."""


def ignore(task: str, warning: str) -> None:
    """Do nothing. This is the default `warn`: the warnings are in each task's `notes` too."""


def learn_tasks(
    context: Context,
    sources: Mapping[str, Any],
    options: LearnOptions,
    confirm: Confirm = decline,
    warn: Warn = ignore,
    start_backend: StartBackend = ray_backend,
) -> Iterator[TaskRecord]:
    """Learn each named source, and yield each task as it is committed.

    A task that the store already has, from the same data, is yielded as `unchanged`.
    """
    context.check_writable()
    if options.gpu is False or context.is_on_a_cluster:  # where the command has reserved no GPU
        context = context.on_cpu
    if options.extend:
        yield from _extend_tasks(context, sources, options, confirm, warn, start_backend)
        return
    if not (exists := Store.exists(context.location)):
        with _unless_created_meanwhile(context):
            Store.check_vacant(context.location)
    before = context.snapshot() if exists else Snapshot(Version(0, ""))
    old = before.tasks
    for name in () if options.replace else old.keys() & sources.keys():
        if not old[name].details.get("fingerprint"):  # no survey could show that it is the same
            context.snapshot().check_free(name)
    options.check(old.keys() - islice(sources, 1))  # later tasks have these parents and more

    with ExitStack() as stack:
        _check_workers(stack, context, options)
        workload = find_workload(context.store.manifest.workload if exists else DEFAULT_WORKLOAD)
        staging = stack.enter_context(staged(workload, options, context.progress))
        data, surveys = {}, {}
        for name, source in sources.items():
            with about_task(name):
                data[name] = staging.local(source, options.skip_unreadable)
                surveys[name] = _survey(context, name, workload, data[name], staging)
        unchanged = _check_taken_names(context, old, surveys, options, confirm)
        if not exists:
            with _unless_created_meanwhile(context):
                context.create_store(DEFAULT_WORKLOAD, {})
        if new := [name for name in surveys if name not in unchanged]:
            _check_plan(context, options)
            for name in new:
                for note in surveys[name].notes:
                    warn(name, note)
            backend = stack.enter_context(start_backend(context, options))
            from orchestrator.learning.learner import Learner, NewTask  # imports torch

        for name, survey in surveys.items():
            if name in unchanged:
                yield {**before.describe(name), "unchanged": True}
                continue
            with about_task(name):
                task = NewTask(name, data[name], survey, old.get(name))
                learned = Learner(task, options, context, backend, confirm).learn()
            yield _record(task, learned, staging)


def _extend_tasks(
    context: Context,
    sources: Mapping[str, Any],
    options: LearnOptions,
    confirm: Confirm,
    warn: Warn,
    start_backend: StartBackend,
) -> Iterator[TaskRecord]:
    """Extend each named task. One whose data has nothing new is yielded as `unchanged`."""
    before = context.snapshot()
    options.check(before.tasks)
    hint = f"; name the data with NAME=PATH, or leave out {option('extend')} for a new task"
    for old in [before.task(name, hint) for name in sources]:
        with about_task(old.name):
            extensions_for(context, old)
    _check_plan(context, options)
    from orchestrator.learning.extender import Extender  # these import torch
    from orchestrator.learning.fingerprints import Fingerprints
    from orchestrator.learning.learner import NewTask

    with ExitStack() as stack:
        _check_workers(stack, context, options)
        workload, changes = type(context.workload), []
        staging = stack.enter_context(staged(workload, options, context.progress))
        for name, source in sources.items():
            with about_task(name):
                old = before.task(name)
                data = staging.local(source, options.skip_unreadable)
                data = replace(data, known_classes=old.classes)
                survey = _survey(context, name, workload, data, staging)
                change = Fingerprints.load(context.store, old).compare(old.classes, survey.labelled)
                check_enough(change.mapping.classes)
                check_extension(old, change.record, confirm)
                again = [staging.original(survey.labelled[each]) for each in change.recorrected]
                check_recorrection(again, confirm)
            changes.append((NewTask(name, data, survey, old), change))
            for note in survey.notes:
                warn(name, note)
        if any(change.added for _, change in changes):
            backend = stack.enter_context(start_backend(context, options))

        for task, change in changes:
            if not change.added:
                yield {**before.describe(task.name), "unchanged": True, "extension": change.record}
                continue
            with about_task(task.name):
                learned = Extender(task, change, options, context, backend, confirm).learn()
            yield {**_record(task, learned, staging), "extension": change.record}


def _check_workers(stack: ExitStack, context: Context, options: LearnOptions) -> None:
    """One CPU worker always fits, so in that case a fault in the data need not wait for Ray."""
    if options.workers > 1 or options.gpu:
        stack.enter_context(context.connected())
        context.check_workers(options.workers, options.gpu)


def _record(task: "NewTask", learned: "Learned", staging: Staging) -> TaskRecord:
    """Describe a task, with the parts about its data that the store does not keep."""
    record = learned.snapshot.describe(task.name)
    if "classes" in record:
        record["suspects"] = [
            {**each, "input": staging.original(each["input"])} for each in learned.suspects
        ]
    if task.data.skip_unreadable:
        record["skipped"] = list(task.survey.skipped)
    return record


@contextmanager
def _unless_created_meanwhile(context: Context) -> Iterator[None]:
    """Suppress an error in the block if another `learn` has just created the same kind of store."""
    try:
        yield
    except ExpertGateError:
        created = Store.exists(context.location)
        if not created or context.store.manifest.workload != DEFAULT_WORKLOAD:
            raise


def _check_plan(context: Context, options: LearnOptions) -> None:
    """Have the workload refuse what it cannot follow, before any features are extracted."""
    from orchestrator.store.tensors import load_expert  # imports torch

    plan = Plan(depth=options.depth, options=options.options)
    if options.parent:
        parent = load_expert(context.store, context.snapshot().task(options.parent))
        plan = replace(plan, parent=parent, force_parent=True)
    context.workload.check(plan)


def _survey(
    context: Context, name: str, workload: type[Workload], data: Data, staging: Staging
) -> Survey:
    """Run the workload's survey, add a fingerprint, and name files as the user knows them."""
    survey = workload.survey(data, begin(context.progress, f"{name}: checking the data"))
    log.info("%r has %d samples in %d classes", name, survey.samples, len(survey.classes))
    return replace(
        survey,
        skipped=list(map(staging.original, survey.skipped)),
        notes=[*map(staging.original, survey.notes), *_unnamed(survey)],
        fingerprint=survey.fingerprint or fingerprint_files(data),
    )


def _unnamed(survey: Survey) -> Iterator[str]:
    if names := sorted(name for name in survey.classes if name.startswith(UNNAMED)):
        yield (
            f"These classes still have the names that `discover` gave them: {listed(names)}. "
            f"Mend that with {command('classes rename')} or {command('classes drop')}."
        )


def _check_taken_names(
    context: Context,
    old: Mapping[str, Task],
    surveys: Mapping[str, Survey],
    options: LearnOptions,
    confirm: Confirm,
) -> set[str]:
    """Refuse, or ask about, each name that is taken. Returns those whose data has not changed."""
    unchanged = set()
    for name in filter(old.__contains__, surveys):
        if options.replace:
            check_replacement(old[name], surveys[name], confirm)
        elif surveys[name].fingerprint == old[name].details["fingerprint"]:
            unchanged.add(name)
        else:
            context.snapshot().check_free(name)
    return unchanged
