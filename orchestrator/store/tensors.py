"""Reads and writes a store's files as tensors. The rest of the store does not import torch."""

import safetensors.torch

from orchestrator.store.records import Family, Task
from orchestrator.store.store import Store
from orchestrator.store.versions import Snapshot
from workloads.base import SavedExpert, SavedFamily, Weights, Workload
from workloads.registry import find_workload


def serialise(weights: Weights) -> bytes:
    """Encode weights as safetensors."""
    # Cloning separates tied tensors, which safetensors refuses.
    return safetensors.torch.save({name: w.contiguous().clone() for name, w in weights.items()})


def load_weights(store: Store, file: str) -> Weights:
    """Read a file of weights."""
    return safetensors.torch.load(store.get(file))


def load_expert(store: Store, task: Task) -> SavedExpert:
    """Read a task's expert."""
    return SavedExpert(load_weights(store, task.expert), task.details)


def load_family(store: Store, snapshot: Snapshot, family: Family) -> SavedFamily:
    """Read a family's shared weights."""
    members = {name: snapshot.task(name).details for name in family.members}
    return SavedFamily(load_weights(store, family.file), members)


def load_workload(store: Store) -> Workload:
    """Build a store's workload, with the weights that all tasks share."""
    manifest = store.manifest
    return find_workload(manifest.workload)(
        manifest.settings, load_weights(store, manifest.weights)
    )
