"""The demo: learn, evaluate and serve a workload's own small tasks, then extend one from Review."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any

from requests import Session

from orchestrator.discovery.inbox import input_id
from orchestrator.ensemble import Ensemble
from orchestrator.progress import Progress, begin
from orchestrator.serving.client import session
from orchestrator.store.locations import is_remote
from orchestrator.store.store import Store
from workloads.base import Demo
from workloads.errors import ExpertGateError
from workloads.registry import find_workload

FOLDER = "expertgate-demo"


def run_demo(
    workload: str, store: str | None, address: str | None, progress: Progress
) -> Iterator[tuple[str, Any]]:
    """Yield (stage, result): "learned" for each task, then "evaluation", "answer" and "files".

    Before the last, a workload with an inbox has "review", "extended" and "new_answer".
    """
    store = store or _unused(FOLDER)
    if is_remote(store):
        raise ExpertGateError(
            "The demo draws its data beside its store. Give a folder.", "invalid_option"
        )
    Store.check_vacant(store)
    begin(progress, "drawing the data")
    data = _unused(f"{Path(store)}-data")
    demo = find_workload(workload).demo(Path(data))
    inbox = _unused(f"{Path(store)}-inbox") if demo.unseen else None
    ensemble = Ensemble.create(
        store, workload=workload, address=address, gate_actors=2, progress=progress, **demo.settings
    )
    with ensemble.connect():
        for task in ensemble.iter_learn(demo.tasks):
            yield "learned", task
        yield "evaluation", ensemble.evaluate(demo.tasks)
        with ensemble.serve(port=0, inbox=inbox) as url, session() as client:
            call = partial(_call, client, url)
            upload = {"file": (str(demo.example), demo.example.read_bytes())}
            yield "answer", call("POST", "predict", files=upload)
            if inbox:
                begin(progress, "sending inputs of new classes")
                yield from _close_the_loop(ensemble, demo, inbox, call)
    yield "files", {"store": store, "data": data, "example": str(demo.example), "inbox": inbox}


def _close_the_loop(
    ensemble: Ensemble, demo: Demo, inbox: str, call: Callable[..., Any]
) -> Iterator[tuple[str, Any]]:
    """Send new classes, label the first, and learn it. The others are left for the user to try."""
    task, label = next(iter(demo.tasks)), next(iter(demo.unseen))
    held_out, *first = demo.unseen[label]
    uploads = [
        *first,
        *(each for name, own in demo.unseen.items() if name != label for each in own),
    ]
    for upload in uploads:
        call("POST", "predict", data=upload)
    time.sleep(1)  # the inbox is written apart from the requests
    groups = call("GET", "inbox")["groups"]
    review = {"inputs": list(map(input_id, first)), "task": task, "label": label}
    labelled = call("POST", "inbox/reviews", json=review)["changed"]
    yield "review", {"sent": len(uploads), "groups": groups, "label": label, "labelled": labelled}

    for extended in ensemble.iter_learn(inbox=inbox):
        yield "extended", extended
    while (health := call("GET", "healthz"))["version"] < ensemble.version and not health["stale"]:
        time.sleep(0.2)
    yield "new_answer", call("POST", "predict", files={"file": (f"a new {label}", held_out)})


def _call(client: Session, url: str, method: str, route: str, **body: Any) -> Any:
    reply = client.request(method, f"{url}/{route}", timeout=120, **body)
    reply.raise_for_status()
    return reply.json()


def _unused(name: str) -> str:
    names = chain([name], (f"{name}-{number}" for number in count(2)))
    return next(each for each in names if not Path(each).exists())
