"""The demo: learn, evaluate and serve a workload's own small tasks."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from orchestrator.ensemble import Ensemble
from orchestrator.progress import Progress, begin
from orchestrator.serving.client import session
from orchestrator.store.locations import is_remote
from orchestrator.store.store import Store
from workloads.errors import ExpertGateError
from workloads.registry import find_workload

FOLDER = "expertgate-demo"


def run_demo(
    workload: str, store: str | None, address: str | None, progress: Progress
) -> Iterator[tuple[str, Any]]:
    """Yield (stage, result): "learned" for each task, then "evaluation", "answer" and "files"."""
    store = store or next(name for name in _numbered(FOLDER) if not Path(name).exists())
    if is_remote(store):
        raise ExpertGateError(
            "The demo draws its data beside its store. Give a folder.", "invalid_option"
        )
    Store.check_vacant(store)
    begin(progress, "drawing the data")
    data = next(name for name in _numbered(f"{Path(store)}-data") if not Path(name).exists())
    demo = find_workload(workload).demo(Path(data))
    ensemble = Ensemble.create(
        store, workload=workload, address=address, gate_actors=2, progress=progress, **demo.settings
    )
    with ensemble.connect():
        for task in ensemble.iter_learn(demo.tasks):
            yield "learned", task
        yield "evaluation", ensemble.evaluate(demo.tasks)
        with ensemble.serve(port=0) as url, session() as client:
            upload = {"file": (str(demo.example), demo.example.read_bytes())}
            reply = client.post(f"{url}/predict", files=upload, timeout=120)
            reply.raise_for_status()
            yield "answer", reply.json()
    yield "files", {"store": store, "data": data, "example": str(demo.example)}


def _numbered(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name}-{number}" for number in count(2))
