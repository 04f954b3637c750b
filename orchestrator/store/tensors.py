"""The store's files as tensors. Apart from the rest, which does without torch."""

import safetensors.torch

from orchestrator.store.records import Task
from orchestrator.store.store import Store
from workloads.base import SavedExpert, Weights, Workload
from workloads.registry import find_workload


def serialise(weights: Weights) -> bytes:
    # The clone parts tied tensors, which safetensors refuses.
    return safetensors.torch.save({name: w.contiguous().clone() for name, w in weights.items()})


def load_weights(store: Store, file: str) -> Weights:
    return safetensors.torch.load(store.get(file))


def load_expert(store: Store, task: Task) -> SavedExpert:
    return SavedExpert(load_weights(store, task.expert), task.details)


def load_workload(store: Store) -> Workload:
    manifest = store.manifest
    return find_workload(manifest.workload)(
        manifest.settings, load_weights(store, manifest.weights)
    )
