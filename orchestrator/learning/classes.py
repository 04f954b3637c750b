"""Renames, merges and drops a task's classes, with no data."""

from collections.abc import Sequence

from orchestrator.context import Context
from orchestrator.learning.confirmation import Confirm, ask
from orchestrator.schemas import Action
from orchestrator.store.records import Family, Task
from orchestrator.store.versions import Snapshot
from workloads.base import ClassMapping, Extensions, Json
from workloads.errors import ExpertGateError
from workloads.spelling import command, option

MIN_CLASSES = 2


def extensions_for(context: Context, task: Task) -> Extensions:
    """Return what changes this task's classes and samples, or say why nothing can."""
    replace = f"Learn it again from all of its data, with {option('replace', True)}"
    if not task.classes:
        workload = context.store.manifest.workload
        cause = f"A task of the {workload} workload has no classes, and cannot be extended."
    elif not (extensions := context.workload.extensions):
        cause = "This workload or preset keeps no class statistics, so its tasks cannot change."
    elif not task.fingerprints:
        cause = (
            "It was learned in store format 1, which kept neither the size of each class nor the "
            "samples' fingerprints, so new samples cannot be weighed against the old ones."
        )
        replace += "; after that it can be extended"
    else:
        return extensions
    raise ExpertGateError(f"{cause} {replace}.", "invalid_option")


def check_enough(classes: Sequence[str]) -> None:
    """Raise unless a task would still have classes to tell apart."""
    if len(classes) < MIN_CLASSES:
        raise ExpertGateError(
            f"That would leave only the class {classes[0]!r}, and a task needs two. "
            f"To be rid of the task, use {command('remove')}.",
            "invalid_option",
        )


def edit_class(
    context: Context, name: str, old: str, new: str | None, confirm: Confirm
) -> Snapshot:
    """Rename a class, merge it into the class that has the new name, or with None drop it."""
    context.check_writable()
    store, task = context.store, context.snapshot().task(name)
    _check_names(task, old, new)
    is_rename = new is not None and new not in task.classes
    update: Json = {"renames": [*task.renames, (old, new)]}
    if is_rename:
        summary, mapping = f"{old!r} to {new!r}", None
        classes = [new if each == old else each for each in task.classes]
        update["details"] = task.details | {"classes": classes}
    else:
        summary = repr(old) if new is None else f"{old!r} into {new!r}"
        renamed = [new or old if each == old else each for each in task.classes]
        mapping = ClassMapping.between(renamed, [each for each in task.classes if each != old])
        check_enough(mapping.classes)
        extensions = extensions_for(context, task)
        loss = "be forgotten" if new is None else f"be merged into {new!r}"
        ask(confirm, f"The class {old!r} of {name!r} would {loss}. Only a rollback undoes that.")
        update |= _relabelled(context, task, extensions, mapping)

    changed = task.model_copy(update=update)
    while True:
        (latest := store.snapshot()).check_unchanged(task)
        family = mapping and _relabelled_family(context, latest, name, mapping)
        action: Action = "drop" if new is None else "rename"
        if committed := store.amend(latest, changed, family, action, summary):
            return committed


def _check_names(task: Task, old: str, new: str | None) -> None:
    if old not in task.classes:
        listing = command("tasks", as_json=True)
        fault = f"The task {task.name!r} has no class {old!r}. {listing} lists those that it has."
    elif new == old:
        fault = "The two names are the same. Give a new one."
    elif new is not None and not (new.strip() and new.isprintable()):
        fault = f"{new!a} is blank or cannot be printed. Give another name."
    else:
        return
    raise ExpertGateError(fault, "invalid_option")


def _relabelled(
    context: Context, task: Task, extensions: Extensions, mapping: ClassMapping
) -> Json:
    """Write the task's files with fewer classes, and return the fields that change."""
    from orchestrator.learning.fingerprints import Fingerprints  # these import torch
    from orchestrator.store.tensors import load_expert, load_weights, serialise
    from workloads.class_statistics import ClassStatistics

    store = context.store
    gate = load_weights(store, task.gate)
    statistics = ClassStatistics.load(gate).relabel(mapping)
    expert = extensions.relabel(load_expert(store, task), mapping, statistics)
    sizes = {"classes": mapping.classes, "samples": round(statistics.samples)}
    return {
        "gate": store.put(serialise(gate | statistics.save())),
        "expert": store.put(serialise(expert.weights)),
        "fingerprints": Fingerprints.load(store, task).relabel(mapping).save(store),
        "details": expert.details | sizes,
    }


def _relabelled_family(
    context: Context, latest: Snapshot, task: str, mapping: ClassMapping
) -> Family | None:
    from orchestrator.learning.families import rewrite_family  # imports torch

    if not (families := context.workload.families):
        return None
    return rewrite_family(
        context.store, latest, task, lambda old: families.relabel(old, task, mapping)
    )
