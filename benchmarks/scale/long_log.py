"""Opening, listing and following a store of 100,000 versions, on a disk and in a bucket."""

import secrets
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.scale.actor_per_gate import seconds
from benchmarks.tables import Row, Tables
from orchestrator import Ensemble
from orchestrator.progress import Progress, begin
from orchestrator.store.bucket import Bucket
from orchestrator.store.files import prefetch
from orchestrator.store.locations import PathOrUrl
from orchestrator.store.records import Change, Task
from orchestrator.store.store import Store

VERSIONS = 100_000
LARGE, SMALL = "large", "customer-0"
SMALL_NAMESPACES = 100
"""They share a tenth of the versions, and one large namespace has the rest."""
REPEATS = 5


def long_log(like: Path, scratch: Path, progress: Progress, bucket: str | None) -> Tables:
    """Each version adds a task with a real task's record, and names of files that are not there."""
    real = Store(like)
    records, manifest = list(real.snapshot().tasks.values()), real.manifest
    store = Store.create(scratch / "store", manifest.workload, {}, b"", manifest.gates)
    advance = begin(progress, "writing the log", VERSIONS)
    for number in range(VERSIONS):
        namespace = LARGE if number % 10 else f"customer-{number // 10 % SMALL_NAMESPACES}"
        task = _renamed(records[number % len(records)])
        store.log.catch_up()
        store.log.append(store.log.head, Change(namespace=namespace, action="learn", add=[task]))
        advance(1)

    roots: dict[str, PathOrUrl] = {"disk": store.root}
    if bucket:
        target, keys = Bucket(bucket), list(store.files.walk())
        advance = begin(progress, "uploading it", len(keys))
        for _ in prefetch(lambda key: target.write(key, store.files.read(key)), keys):
            advance(1)
        roots["bucket"] = bucket
    begin(progress, "timing")
    return {
        "A long log, ms": [
            {"store": place} | _times(root, namespace, records[0])
            for place, root in roots.items()
            for namespace in (SMALL, LARGE)
        ]
    }


def _renamed(task: Task) -> Task:
    def file() -> str:
        return f"{secrets.token_hex(32)}-{secrets.token_hex(8)}"

    files = {"gate": file(), "expert": file(), "fingerprints": file()}
    return task.model_copy(update={"name": f"{task.name} {secrets.token_hex(6)}", **files})


def _times(root: PathOrUrl, namespace: str, like: Task) -> Row:
    opened = partial(Ensemble.open, root, namespace=namespace)
    writer, follower = Store(root, namespace), Store(root, namespace)

    def follow() -> float:
        served = follower.snapshot()
        writer.commit(_renamed(like))
        return seconds(lambda: follower.snapshot().changed_since(served))

    works = {
        "open": lambda: seconds(opened),
        "open, and list 100": lambda: seconds(lambda: opened().tasks(limit=100)),
        "open, and list all": lambda: seconds(lambda: opened().tasks()),
        "follow a commit": follow,
    }
    times = {name: median(work() for _ in range(REPEATS)) for name, work in works.items()}
    return {"tasks": len(follower.snapshot().tasks)} | {
        k: round(1000 * v) for k, v in times.items()
    }
