"""Groups inputs, and says what each group looks like."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from orchestrator.gating.kinds import gate_kind
from orchestrator.gating.routes import Route
from orchestrator.schemas import GroupRecord, Shift
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_weights
from orchestrator.store.versions import Snapshot
from workloads.base import Weights
from workloads.registry import find_workload
from workloads.rows import Rows

MAX_COMPARED = 256
LOADED_GATES = 16


class Observation(NamedTuple):
    """What the ensemble makes of one input. The defaults are those of one with no tasks."""

    name: str
    task: str | None = None
    label: str | None = None
    novelty: float = 1


class Group(NamedTuple):
    """Some inputs, by their indices, and the record that users see."""

    rows: list[int]
    record: GroupRecord


def novelty_of(route: Route) -> float:
    """Return a route's novelty. A gate that gives none says only whether the input is known."""
    if route.novelty is None:
        return 0.5 if route.known else 1
    return route.novelty


def find_groups(
    store: Store,
    snapshot: Snapshot,
    features: Rows | Tensor,
    inputs: Sequence[Observation],
    count: int | None = None,
) -> list[Group]:
    """Group the inputs that the ensemble does not know, given their [inputs, width] features."""
    from orchestrator.discovery.clustering import cluster  # few servers need scikit-learn

    kind = gate_kind(store.manifest.gates)
    stray_distance = find_workload(store.manifest.workload).stray_distance
    assert stray_distance
    novelty = torch.tensor([each.novelty for each in inputs], dtype=torch.float32)

    @lru_cache(LOADED_GATES)
    def gate_of(task: str) -> Weights:
        return kind.load(load_weights(store, snapshot.task(task).gate))

    def describe(rows: Tensor) -> Group:
        members = [inputs[row] for row in rows.tolist()]
        shift: Shift = "new_task"
        if task := commonest(each.task for each in members):
            some = rows[:: math.ceil(len(rows) / MAX_COMPARED)]
            shift = kind.shift(gate_of(task), features[some])
        record: GroupRecord = {
            "group": members[0].name,
            "inputs": [each.name for each in members],
            "nearest": task,
            "nearest_label": commonest(each.label for each in members if each.task == task),
            "kind": shift,
        }
        return Group(rows.tolist(), record)

    return list(map(describe, cluster(features, novelty, stray_distance, count)))


def commonest(names: Iterable[str | None]) -> str | None:
    """Return the most frequent name, if there is any."""
    counts = Counter(filter(None, names))
    return max(counts, key=counts.__getitem__, default=None)
