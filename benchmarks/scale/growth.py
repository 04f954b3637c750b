"""The 14 real tasks among ever more synthetic ones, through the gate actors."""

import shutil
from functools import partial
from pathlib import Path
from statistics import fmean, median

import torch
from torch import Tensor

from benchmarks.accuracy.streams import Pairs
from benchmarks.scale.actor_per_gate import actor_for_each_gate, latencies, megabytes, seconds
from benchmarks.scale.synthetic import Synthesiser
from benchmarks.speed.bench import Bench, classification
from benchmarks.tables import Row, Tables
from orchestrator import Ensemble
from orchestrator.gating.actors import GatePool
from orchestrator.gating.kinds import gate_kind
from orchestrator.gating.kinds.base import GateStack
from orchestrator.gating.routes import Route, Scope
from orchestrator.progress import begin
from orchestrator.runtime.cluster import connected
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_weights
from workloads.batching import batched

SIZES = (14, 100, 1000, 10_000)
BASELINE_SIZES = (14, 28)
ROUNDS = 6
IMAGES = 256
PAGE = 32
WARM_UP = 1024


def scale(bench: Bench, scratch: Path, new_task: Pairs) -> Tables:
    real, store = (Store(shutil.copytree(bench.store, scratch / name)) for name in ("real", "more"))
    synthesiser = Synthesiser(store)
    begin(bench.progress, "extracting features")
    features = _features(bench)

    rows, costs, learning = [], [], []
    for size in SIZES:
        begin(bench.progress, f"{size} tasks")
        synthesiser.grow_to(size)
        with Ensemble.open(store.root).connect() as grown:
            pool = GatePool(store.root)
            costs.append({"tasks": size} | _costs(store, pool, features))
            grown.predict([case.image for case in bench.cases[-WARM_UP:]])
            costs[-1] |= {"gate actor, MB": megabytes("GateActor"), "all, MB": megabytes()}
            rows.append({"tasks": size} | _agreement(store, pool, features))
            rows[-1] |= _rates(bench, Ensemble.open(real.root), grown) if size > SIZES[0] else {}
        begin(bench.progress, f"{rows[-1]} {costs[-1]}")
        if size == 1000:
            learning.append(_learning(real, store, new_task))
    begin(bench.progress, "an actor for each gate")
    with connected(None):
        baseline = actor_for_each_gate(store, BASELINE_SIZES, features)
    return {
        "Scale: prediction": rows[1:],
        "Scale: costs": costs,
        "Scale: learning one more": learning,
        "Scale: an actor for each gate": baseline,
    }


def _features(bench: Bench) -> Tensor:
    workload = classification(Store(bench.store))
    prepared = (workload.prepare(case.image) for case in bench.cases)
    return torch.cat([workload.encode(batch).features for batch in batched(prepared)])


def _costs(store: Store, pool: GatePool, features: Tensor) -> Row:
    """Time listing, loading, routing, and a live update: from a commit until its gate is loaded."""
    listing = median(seconds(lambda: Ensemble.open(store.root).tasks()) for _ in range(3))
    snapshot, follower = store.snapshot(), Store(store.root)
    loading = seconds(lambda: pool.load(snapshot.version))
    *_, last = snapshot.tasks.values()
    for _ in range(2):  # an actor holds two versions
        store.rollback(snapshot.version.number)
        store.remove(last.name)
        pool.load(follower.snapshot().version)
    version = store.commit(last).version
    update = seconds(lambda: pool.load(follower.snapshot().version))
    return {
        "open and list, ms": round(1000 * listing),
        "start and load, s": round(loading, 1),
        "live update, ms": round(1000 * update),
    } | latencies(lambda batch: pool.route(batch, [Scope(version)] * len(batch)), features)


def _agreement(store: Store, pool: GatePool, features: Tensor) -> Row:
    """Count how often the shortlist finds the same best gate as a full scan."""
    snapshot = store.snapshot()
    parts = features.split(IMAGES)
    scope = Scope(snapshot.version)
    routes = [own for part in parts for own in pool.route(part, [scope] * len(part))]
    probabilities = [route.probabilities for route in routes if isinstance(route, Route)]
    chosen = [max(each, key=each.__getitem__) for each in probabilities]
    kind = gate_kind(store.manifest.gates)
    least, best = torch.full([len(features)], torch.inf), torch.zeros(len(features)).long()
    for start, page in enumerate(batched(snapshot.tasks.values(), PAGE)):
        gates = GateStack.concatenate([kind.pack(load_weights(store, t.gate)) for t in page])
        errors, places = torch.cat([gates.errors(part) for part in parts]).min(1)
        best = torch.where(errors < least, start * PAGE + places, best)
        least = least.minimum(errors)
    names = list(snapshot.tasks)
    agreed = sum(names[place] == task for place, task in zip(best.tolist(), chosen, strict=True))
    return {
        "shortlist agrees": f"{agreed} of {len(chosen)}",
        "won by synthetic gates": fmean(task.startswith("synthetic") for task in chosen),
    }


def _rates(bench: Bench, real: Ensemble, grown: Ensemble) -> Row:
    """Time `predict`, alternating with the 14 tasks alone, which also use a gate actor."""
    images = [case.image for case in bench.cases]
    with real.connect():
        real.predict(images[-WARM_UP:])
        turns = list(batched(images, IMAGES))[:ROUNDS]
        times = [[seconds(partial(e.predict, turn)) for e in (real, grown)] for turn in turns]
    few, many = map(sum, zip(*times, strict=True))
    return {"images a second": ROUNDS * IMAGES / many, "over 14 tasks'": few / many}


def _learning(real: Store, grown: Store, data: Pairs) -> Row:
    """Time one more `learn` with default settings, from Ray's start to the commit."""

    def learn(store: Store) -> float:
        taken = seconds(
            lambda: Ensemble.open(store.root).learn({"new": data}, confirm=lambda _: True)
        )
        store.remove("new")
        return taken

    first, second, third, fourth = map(learn, (real, grown, grown, real))
    few, many = (first + fourth) / 2, (second + third) / 2
    return {"at 14, s": round(few, 1), "at 1,000, s": round(many, 1), "ratio": many / few}
