"""The 14 real tasks among ever more synthetic ones, through the gate actors."""

import shutil
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import groupby
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, median

import torch
from torch import Tensor

from benchmarks.accuracy.streams import Pairs
from benchmarks.scale.actor_per_gate import (
    actor_for_each_gate,
    each_megabytes,
    latencies,
    megabytes,
    seconds,
)
from benchmarks.scale.synthetic import Synthesiser
from benchmarks.speed.bench import Bench, classification
from benchmarks.tables import Row, Tables
from orchestrator import Ensemble
from orchestrator.gating.actors import GatePool
from orchestrator.gating.cache import GateCache
from orchestrator.gating.index import ALL_GATES
from orchestrator.gating.kinds import gate_kind
from orchestrator.gating.kinds.base import GateStack
from orchestrator.gating.mean_index import MeanIndex
from orchestrator.gating.routes import Scope
from orchestrator.gating.shortlist import refine
from orchestrator.progress import begin
from orchestrator.runtime.cluster import connected
from orchestrator.store.locations import PathOrUrl
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_weights
from workloads.batching import batched
from workloads.hardware import CPU

SIZES = (10_000, 100_000)
ACTORS = (1, 2, 4)
"""The numbers that are tried at the largest size."""
BASELINE_SIZES = (14, 28)
ROUNDS = 4
IMAGES = 256
STACK = 64


def scale(bench: Bench, scratch: Path, new_task: Pairs, sizes: Sequence[int] = SIZES) -> Tables:
    real, store = (Store(shutil.copytree(bench.store, scratch / name)) for name in ("real", "more"))
    synthesiser = Synthesiser(store)
    begin(bench.progress, "extracting features")
    images, features = [case.image for case in bench.cases], _features(bench)
    full_scan = _FullScan(store, features)

    rates, costs, learning = [], [], []
    for size in sizes:
        begin(bench.progress, f"{size} tasks")
        synthesiser.grow_to(size)
        costs.append({"tasks": size} | _agreement(store, full_scan, features))
        with connected(None):
            costs[-1] |= _costs(store, GatePool(store.root, 1), features)
        for actors in ACTORS if size == max(sizes) else ACTORS[:1]:
            # In a new process, whose memory is a user's and not that of making all these gates.
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                row = process.submit(_rates, real.root, store.root, actors, images, features)
            rates.append({"tasks": size, "actors": actors} | row.result())
            begin(bench.progress, str(rates[-1]))
        learning.append({"tasks": size} | _learning(real, store, new_task))
        begin(bench.progress, f"{costs[-1]} {learning[-1]}")
    begin(bench.progress, "an actor for each gate")
    with connected(None):
        baseline = actor_for_each_gate(store, BASELINE_SIZES, features)
    return {
        "Scale: prediction": rates,
        "Scale: costs": costs,
        "Scale: learning one more": learning,
        "Scale: an actor for each gate": baseline,
    }


def _features(bench: Bench) -> Tensor:
    workload = classification(Store(bench.store))
    prepared = (workload.prepare(case.image) for case in bench.cases)
    return torch.cat([workload.encode(batch).features for batch in batched(prepared)])


class _FullScan:
    """Finds each input's best gate among all of them, as the store grows."""

    def __init__(self, store: Store, features: Tensor) -> None:
        self._store, self._features, self._names = store, features, list[str]()
        self._least = torch.full([len(features)], torch.inf)
        self._best = torch.zeros(len(features), dtype=torch.long)

    def best(self) -> list[str]:
        kind, tasks = gate_kind(self._store.manifest.gates), self._store.snapshot().tasks
        new = list(tasks)[len(self._names) :]
        packed = ((name, kind.pack(load_weights(self._store, tasks.gate(name)))) for name in new)
        for _, of_one_rank in groupby(packed, lambda each: each[1].tensors["encoders"].shape):
            for batch in batched(of_one_rank, STACK):
                names, gates = zip(*batch, strict=True)
                errors, places = GateStack.concatenate(gates).errors(self._features).min(1)
                self._best = (len(self._names) + places).where(errors < self._least, self._best)
                self._least = self._least.minimum(errors)
                self._names += names
        return [self._names[place] for place in self._best.tolist()]


def _agreement(store: Store, full_scan: _FullScan, features: Tensor) -> Row:
    """Count how often the shortlist finds the same best gate as a full scan."""
    cache, snapshot = GateCache(Store(store.root), CPU), store.snapshot()
    building = seconds(lambda: cache.index(snapshot.version, ALL_GATES))
    index = cache.index(snapshot.version, ALL_GATES)
    assert isinstance(index, MeanIndex)
    estimates = dict(enumerate(index.top_k(features)))
    found = refine(features, estimates, lambda task: cache.packed(snapshot.tasks.gate(task)))
    chosen = [own[0].task for own in found.values() if isinstance(own, list)]
    agreed = sum(ours == right for ours, right in zip(chosen, full_scan.best(), strict=True))
    return {
        "shortlist agrees": f"{agreed} of {len(chosen)}",
        "won by synthetic gates": fmean(task.startswith("synthetic") for task in chosen),
        "first indexing, s": round(building, 1),
    }


def _costs(store: Store, pool: GatePool, features: Tensor) -> Row:
    """Time listing, loading, routing, and a live update: from a commit until its gate is loaded."""
    listing = median(seconds(lambda: Ensemble.open(store.root).tasks(limit=100)) for _ in range(3))
    snapshot, follower = store.snapshot(), Store(store.root)
    loading = seconds(lambda: pool.load(snapshot.version))
    last = snapshot.task(list(snapshot.tasks)[-1])
    store.remove(last.name)
    pool.load((served := follower.snapshot()).version)
    version = store.commit(last).version

    def follow() -> None:
        (latest := follower.snapshot()).changed_since(served)
        pool.load(latest.version)

    return {
        "open and list, ms": round(1000 * listing),
        "start and load, s": round(loading, 1),
        "live update, ms": round(1000 * seconds(follow)),
    } | latencies(lambda batch: pool.route(batch, [Scope(version)] * len(batch)), features)


def _rates(
    real: PathOrUrl, root: PathOrUrl, count: int, images: list[bytes], features: Tensor
) -> Row:
    """Time `predict`, alternating with the 14 tasks alone, which also use a gate actor.

    The gates are first warmed up on the inputs that are not timed.
    """
    with Ensemble.open(root, gate_actors=count).connect() as grown:
        pool, scope = GatePool(root, count), Scope(Store(root).version())
        parts = features[ROUNDS * IMAGES :].split(IMAGES)
        routing = [seconds(partial(pool.route, x, [scope] * len(x))) / len(x) for x in parts]
        grown.predict(images[-IMAGES:])
        actors = sorted(each_megabytes("GateActor"), reverse=True)
        memory = {"gate actor, MB": actors[0], "each other, MB": max(actors[1:], default=None)}
        memory["all, MB"] = megabytes()
        with Ensemble.open(real).connect() as few:
            few.predict(images[-IMAGES:])
            turns = list(batched(images, IMAGES))[:ROUNDS]
            times = [[seconds(partial(e.predict, turn)) for e in (few, grown)] for turn in turns]
    at_14, here = map(sum, zip(*times, strict=True))
    rates = {"images a second": ROUNDS * IMAGES / here, "over 14 tasks'": at_14 / here}
    return rates | {"routing an image, ms": 1000 * median(routing[-3:])} | memory


def _learning(real: Store, grown: Store, data: Pairs) -> Row:
    """Time one more `learn` from opening the store to the commit: of a head, which hides least."""

    def learn(store: Store) -> float:
        taken = seconds(
            lambda: Ensemble.open(store.root).learn({"new": data}, depth=0, confirm=lambda _: True)
        )
        store.rollback(store.version().number - 1)
        return taken

    first, second, third, fourth = map(learn, (real, grown, grown, real))
    few, many = (first + fourth) / 2, (second + third) / 2
    return {"at 14, s": round(few, 1), "here, s": round(many, 1), "ratio": many / few}
