"""Reads all that a store needs, and compares it with its checksums."""

from orchestrator.store.files import DamageError, prefetch
from orchestrator.store.store import Store
from workloads.base import Json

UNOWNED: Json = {"namespace": None, "task": None, "family": None, "current": True}


def check(store: Store) -> Json:
    """Verify the log, and every namespace's files that `gc` has left. Returns `check`'s JSON."""
    store = Store(store.root, store.namespace, use_snapshots=False)
    faults: list[Json] = []
    try:
        store.log.catch_up()
    except DamageError as damage:
        faults.append({"file": damage.key, "fault": damage.fault} | UNOWNED)
    owners = {store.manifest.weights: UNOWNED}
    for namespace in store.log.namespaces:
        owners |= _owners(store.in_namespace(namespace))

    def inspect(name: str) -> Json | None:
        try:
            store.get(name)
        except DamageError as damage:
            return {"file": damage.key, "fault": damage.fault} | owners[name]
        return None

    faults += filter(None, prefetch(inspect, owners))
    return {"version": store.timeline.latest.number, "files": len(owners), "faults": faults}


def _owners(store: Store) -> dict[str, Json]:
    """Say what needs each of a namespace's files."""
    changes = store.timeline.changes
    current = store.snapshot(len(changes)).owners
    families = {each.file: each.number for change in changes for each in change.families}
    return {
        name: {
            "namespace": store.namespace,
            "task": task,
            "family": families.get(name),
            "current": name in current,
        }
        for change in changes
        for name, task in change.owners.items()
        if name not in store.log.deleted
    }
