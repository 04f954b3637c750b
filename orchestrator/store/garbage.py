"""Garbage collection: deletes the files that no version worth keeping needs.

A log entry lists the files before they are deleted. A later commit or rollback sees that entry, and
an earlier one changes the plan, so safety depends on neither a lock nor a clock.
"""

import re
from collections.abc import Callable, Sequence, Set
from datetime import UTC, datetime, timedelta

from orchestrator.store.check import check
from orchestrator.store.records import FILE_NAME, Change, Snapshot
from orchestrator.store.store import Store, file_key
from workloads.base import Json
from workloads.errors import ExpertGateError
from workloads.spelling import command

IN_PROGRESS = timedelta(days=1)
"""A file that no entry names may be a running command's, until it is this old."""
STORED = re.compile(rf"files/({FILE_NAME})\.safetensors")
UNFINISHED = re.compile(r"(files|log)/\.[0-9a-f]{32}\.draft|checkpoints/[0-9a-f]{64}\.pt(#\d+)?")


def collect(store: Store, keep: int, confirm: Callable[[Json], bool]) -> Json:
    """Delete what the last `keep` versions and a pinned one do not need, if `confirm` agrees.

    If the store changes meanwhile, `confirm` is called again with the new plan.
    """
    if keep < 1:
        raise ExpertGateError(f"keep is {keep}. Give 1 or more.", "invalid_option")
    while True:
        latest = store.snapshot()
        plan = _plan(store, latest, keep)
        if not plan["files"]:
            return plan | {"deleted": False}
        _check_sound(store)
        if not confirm(plan):
            return plan | {"deleted": False}
        names = [found[1] for key in plan["files"] if (found := STORED.fullmatch(key))]
        entry = Change(action="gc", delete=names, lose=plan["versions"])
        if not names or store.log.append(latest.version, entry):
            for key in plan["files"]:
                store.files.delete(key)
            return plan | {"deleted": True}


def _plan(store: Store, latest: Snapshot, keep: int) -> Json:
    log, last = store.log, latest.version.number
    changes = log.changes[:last]
    needed = {store.manifest.weights}
    pinned = [] if log.pinned is None else [log.pinned]
    for number in [*sorted({*range(last + 1)} - log.lost)[-keep:], *pinned]:
        needed.update(store.snapshot(number).owners)
    garbage = {name for change in changes for name in change.owners} - needed - log.deleted
    tasks = {task.name for change in changes for task in change.add if task.files & garbage}

    present, long_ago = store.files.walk(), datetime.now(UTC) - IN_PROGRESS
    ours = {key for key in present if STORED.fullmatch(key) or UNFINISHED.fullmatch(key)}
    unneeded = ours - set(map(file_key, needed))
    abandoned = {key for key in unneeded if present[key].written < long_ago}
    keys = abandoned | set(map(file_key, garbage)) | ours & set(map(file_key, log.deleted))
    return {
        "files": sorted(keys),
        "bytes": sum(present[key].size for key in keys & ours),
        "tasks": sorted(tasks),
        "versions": [number for number in _needing(changes, garbage) if number not in log.lost],
        "spared": len(unneeded - keys),
    }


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
