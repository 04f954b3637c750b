"""Reads all that a store needs, and compares it with its checksums."""

from orchestrator.store.files import DamageError, prefetch
from orchestrator.store.store import Store
from workloads.base import Json


def check(store: Store) -> Json:
    """Verify the log and every file that `gc` has not deleted. Returns the JSON of `check`."""
    faults: list[Json] = []
    try:
        store.snapshot()
    except DamageError as damage:
        found = {"file": damage.key, "fault": damage.fault}
        faults.append(found | {"task": None, "family": None, "current": True})
    latest = store.snapshot(len(store.log.changes))
    current = {store.manifest.weights, *latest.owners}
    owners = {store.manifest.weights: None} | {
        name: task
        for change in store.log.changes
        for name, task in change.owners.items()
        if name not in store.log.deleted
    }

    families = {each.file: each.number for change in store.log.changes for each in change.families}

    def inspect(name: str) -> Json | None:
        try:
            store.get(name)
        except DamageError as damage:
            found = {"file": damage.key, "fault": damage.fault}
            return found | {
                "task": owners[name],
                "family": families.get(name),
                "current": name in current,
            }
        return None

    faults += filter(None, prefetch(inspect, owners))
    return {"version": latest.version.number, "files": len(owners), "faults": faults}
