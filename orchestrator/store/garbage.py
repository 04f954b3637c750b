"""Garbage collection: deletes the files that no version worth keeping needs.

A log entry lists the files before they are deleted. A later commit or rollback sees that entry, and
an earlier one changes the plan, so safety depends on neither a lock nor a clock.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence, Set
from datetime import UTC, datetime, timedelta

from orchestrator.store.check import check
from orchestrator.store.index_files import keys_of, prefix_of
from orchestrator.store.records import FILE_NAME, Change
from orchestrator.store.store import Store, file_key
from workloads.base import Json
from workloads.errors import ExpertGateError
from workloads.spelling import command

IN_PROGRESS = timedelta(days=1)
"""A file that no entry names may be a running command's, until it is this old."""
STORED = re.compile(rf"files/({FILE_NAME})\.safetensors")
UNFINISHED = re.compile(
    r"(files|log|snapshots|index|keys)/\.[0-9a-f]{32}\.draft|checkpoints/[0-9a-f]{64}\.pt(#\d+)?"
)


def collect(
    store: Store, keep: int, confirm: Callable[[Json], bool], everywhere: bool = True
) -> Json:
    """Delete what the last `keep` versions and a pinned one do not need, if `confirm` agrees.

    It collects in every namespace, or in the store's own alone. If the store changes meanwhile,
    `confirm` is called again with the new plan.
    """
    if keep < 1:
        raise ExpertGateError(f"keep is {keep}. Give 1 or more.", "invalid_option")
    while True:
        store.log.catch_up()
        head = store.log.head
        plan, entries = _plan(
            store, keep, store.log.namespaces if everywhere else [store.namespace]
        )
        if not plan["files"]:
            return plan | {"deleted": False}
        _check_sound(store)
        if not confirm(plan):
            return plan | {"deleted": False}
        for entry in entries:
            if not (appended := store.log.append(head, entry)):
                break
            head = appended
        else:
            for key in plan["files"]:
                store.files.delete(key)
            return plan | {"deleted": True}


def _plan(store: Store, keep: int, namespaces: Collection[str]) -> tuple[Json, list[Change]]:
    """Return what users are shown, and a log entry for each namespace that loses files."""
    log, needed = store.log, {store.manifest.weights}
    named = {
        namespace: {name for change in log.timeline(namespace).changes for name in change.owners}
        for namespace in {store.namespace, *log.namespaces}
    }
    for namespace, files in named.items():
        needed |= _kept(store.in_namespace(namespace), keep) if namespace in namespaces else files
    garbage = {namespace: files - needed - log.deleted for namespace, files in named.items()}

    present, long_ago = store.files.walk(), datetime.now(UTC) - IN_PROGRESS
    ours = {key for key in present if STORED.fullmatch(key) or UNFINISHED.fullmatch(key)}
    unneeded = ours - set(map(file_key, needed))
    logged = set(map(file_key, log.deleted.union(*garbage.values())))
    abandoned = {key for key in unneeded - logged if present[key].written < long_ago}
    keys = abandoned | logged & ours | set(map(file_key, set().union(*garbage.values())))
    indexed = [key for key in present if key.startswith("index/")]
    for namespace in namespaces:
        keys |= _stale_index(store.in_namespace(namespace), indexed)
    garbage[store.namespace] |= {found[1] for found in map(STORED.fullmatch, abandoned) if found}

    losses = {name: _losses(store.in_namespace(name), garbage[name]) for name in sorted(garbage)}
    entries = [
        Change(namespace=name, action="gc", delete=sorted(garbage[name]), lose=lost["versions"])
        for name, lost in losses.items()
        if garbage[name]
    ]
    plan = {
        "files": sorted(keys),
        "bytes": sum(present[key].size for key in keys & present.keys()),
        **losses.pop(store.namespace),
        "namespaces": {name: lost for name, lost in losses.items() if garbage[name]},
        "spared": len(unneeded - keys),
    }
    return plan, entries


def _kept(store: Store, keep: int) -> set[str]:
    """The files of a namespace's last versions, and of its pinned one."""
    timeline = store.timeline
    left = [number for number in range(len(timeline.entries) + 1) if number not in timeline.lost]
    numbers = [*left[-keep:], timeline.served.number]
    return {name for number in numbers for name in store.snapshot(number).owners}


def _stale_index(store: Store, present: Iterable[str]) -> set[str]:
    """The namespace's index files, less those of its latest version and of its pinned one."""
    prefix = prefix_of(store.namespace)
    if keys := {key for key in present if key.startswith(prefix)}:
        for version in {store.timeline.latest, store.timeline.served}:
            keys -= keys_of(store.snapshot(version.number))
    return keys


def _losses(store: Store, garbage: Set[str]) -> Json:
    changes, lost = store.timeline.changes, store.timeline.lost
    tasks = {task.name for change in changes for task in change.add if task.files & garbage}
    versions = [number for number in _needing(changes, garbage) if number not in lost]
    return {"tasks": sorted(tasks), "versions": versions}


def _needing(changes: Sequence[Change], files: Set[str]) -> list[int]:
    """The versions that need any of these files."""
    # A version's affected tasks and families are the bits of one number, since a set for each
    # would be vast. A task is known by its name, and a family by its number.
    needing = [
        {task.name for task in change.add if task.files & files}
        | {family.number for family in change.families if family.members and family.file in files}
        for change in changes
    ]
    bits = {key: 1 << place for place, key in enumerate(set().union(*needing))}
    held = [0]
    for change, added in zip(changes, needing, strict=True):
        replaced: set[str | int] = {*change.remove, *(task.name for task in change.add)}
        replaced.update(family.number for family in change.families)
        mask = held[-1 if change.base is None else change.base]
        mask &= ~sum(bits.get(key, 0) for key in replaced)
        held.append(mask | sum(bits[key] for key in added))
    return [number for number, mask in enumerate(held) if mask]


def _check_sound(store: Store) -> None:
    if fault := next((fault for fault in check(store)["faults"] if fault["current"]), None):
        raise ExpertGateError(
            f"The store's file {fault['file']} {fault['fault']}, and an older version may be the "
            f"only intact one. Nothing was deleted. Run {command('check')}, and repair the store.",
            "damaged_file",
        )
