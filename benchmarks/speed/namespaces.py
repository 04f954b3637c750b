"""A server of 200 namespaces, in turn with a server of one, and with one that keeps an inbox."""

import json
import random
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.accuracy.in_process import learn
from benchmarks.accuracy.streams import image_tasks
from benchmarks.speed.bench import Case
from benchmarks.speed.load import Run, load, summarise
from benchmarks.speed.turns import parked
from benchmarks.tables import Row, Tables
from orchestrator import Ensemble
from orchestrator.progress import Progress, begin
from orchestrator.store.store import Store

NAMESPACES = 200
TASKS = ("flowers", "satellite", "signs")
"""Each namespace has these. With default settings, one of them has an adapter."""
CLIENTS, ROUNDS, REQUESTS = 32, 6, 600


def namespaces(data: Path, scratch: Path, progress: Progress) -> Tables:
    stream = image_tasks(data, TASKS)
    learn(one := scratch / "one", stream, progress)
    many = shutil.copytree(one, scratch / "many")
    keys = {one: _copy_tasks(one, 1), many: _copy_tasks(many, NAMESPACES)}
    cases = [Case(x, name, y) for name, task in stream.items() for x, y in task.test]
    setups: dict[str, tuple[Path, list[object]]] = {
        "1 namespace": (one, []),
        f"{NAMESPACES} namespaces": (many, []),
        "1 namespace, with an inbox": (one, ["--inbox", scratch / "inbox"]),
    }
    runs: dict[str, list[Run]] = defaultdict(list)
    with ExitStack() as stack:
        turns = {name: stack.enter_context(parked(_served(*own))) for name, own in setups.items()}
        advance = begin(progress, "timing", ROUNDS)
        for number in range(-1, ROUNDS):  # the first round loads every gate and expert
            if number < 0:
                first = {case.task: case for case in cases}.values()
                sent = [case for case in first for _ in range(NAMESPACES)]
            else:
                sent = random.Random(number).sample(cases, REQUESTS)
                # Bytes after an image's end make it new to the inbox.
                sent = [case._replace(image=case.image + bytes([number])) for case in sent]
            for name, turn in turns.items():
                with turn() as url:
                    runs[name].append(load(url, sent, CLIENTS, keys[setups[name][0]]))
            advance(number >= 0)
    rows: list[Row] = [{"server": name} | summarise(own[1:]) for name, own in runs.items()]
    base = rows[0]["requests a second"]
    return {"Namespaces": [row | {"over one": row["requests a second"] / base} for row in rows]}


def _copy_tasks(root: Path, count: int) -> list[str]:
    """Give each of some namespaces the tasks, in files of its own, and return their keys."""
    store, keys = Store(root), []
    tasks = store.snapshot().tasks.values()
    for own in (store.in_namespace(f"customer-{number}") for number in range(count)):
        for task in tasks:
            files = {part: own.put(own.get(getattr(task, part))) for part in ("gate", "expert")}
            own.commit(task.model_copy(update=files))
        keys.append(Ensemble.open(root).keys.add(own.namespace)["key"])
    return keys


@contextmanager
def _served(store: Path, options: list[object]) -> Iterator[str]:
    arguments = ["-m", "orchestrator", "serve", "--port", 0, "--json", "--store", store, *options]
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            assert server.stdout
            yield json.loads(server.stdout.readline())["url"]
        finally:
            server.terminate()
