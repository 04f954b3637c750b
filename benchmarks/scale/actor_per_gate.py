"""The plain design, with an actor for each gate, beside ours."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import psutil
import ray
import torch
from torch import Tensor

from benchmarks.tables import Row
from orchestrator.gating.kinds import gate_kind
from orchestrator.gating.kinds.base import GateStack
from orchestrator.store.locations import PathOrUrl
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_weights

CALLS = 9


class OneGate:
    def __init__(self, root: PathOrUrl, file: str) -> None:
        store = Store(root)
        packed = gate_kind(store.manifest.gates).pack(load_weights(store, file))
        self._gate = GateStack.concatenate([packed])

    def errors(self, features: Any) -> list[float]:
        return self._gate.errors(torch.tensor(features))[:, 0].tolist()


def actor_for_each_gate(store: Store, sizes: tuple[int, ...], features: Tensor) -> list[Row]:
    actors: list[Any] = []
    rows = []

    def ask(batch: Tensor) -> object:
        return ray.get([actor.errors.remote(batch.numpy()) for actor in actors])

    for size in sizes:
        for task in list(store.snapshot(size).tasks.values())[len(actors) :]:
            actors.append(ray.remote(OneGate).options(num_cpus=0).remote(store.root, task.gate))
        rows.append({"gates": size} | latencies(ask, features) | {"MB": megabytes("OneGate")})
    for actor in actors:
        ray.kill(actor)
    return rows


def latencies(ask: Callable[[Tensor], object], features: Tensor) -> Row:
    """Time one scatter-gather, for 1 input and for 32."""
    ask(features[:1])
    return {
        f"{size} at once, ms": round(
            1000 * median(seconds(partial(ask, features[n : n + size])) for n in range(CALLS)), 1
        )
        for size in (1, 32)
    }


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def megabytes(title: str = "") -> int:
    return sum(each_megabytes(title))


def each_megabytes(title: str) -> list[int]:
    """Return the memory of those with this title, among this process and its descendants."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    named = (p for p in family if p.status() != "zombie" and title in " ".join(p.cmdline()))
    return [process.memory_full_info().pss // 10**6 for process in named]
