"""A store of more gates than a full scan is used for."""

import torch

from orchestrator.store.records import Task
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_weights, serialise
from workloads.class_statistics import ClassStatistics
from workloads.settings import GateSettings

TASKS, WIDTH = 300, 192


def add_gate(store, number):
    generator, labels = torch.Generator().manual_seed(number), torch.arange(60) % (2 + number % 3)
    means = torch.randn(4, WIDTH, generator=generator)
    features = means[labels] + torch.randn(60, WIDTH, generator=generator)
    gate = ClassStatistics.of(features, labels, 8).save() | {
        "shifts": torch.zeros(1, WIDTH),
        "scale": torch.tensor(1.0),
        "usual_error": torch.tensor(float(WIDTH)),
        "usual_misses": torch.ones(2, 2),
        "held_out": torch.ones(1, 2),
        "threshold": torch.tensor(100.0),
    }
    file = store.put(serialise(gate))
    fields = {"relatives": {}, "takes_from": {}, "parent": None, "transfer": "head", "reason": ""}
    task = Task(name=str(number), gate=file, expert=file, **fields, losses={}, details={})
    return store.commit(task).version


def many_gates(root):
    store = Store.create(root, "any", {}, b"", GateSettings(rank=8))
    for number in range(TASKS):
        add_gate(store, number)
    return store


def inputs(store):
    """One near each task."""
    tasks = store.snapshot().tasks.values()
    means = torch.stack([load_weights(store, task.gate)["means"][0] for task in tasks])
    return means + 1.5 * torch.randn(means.shape, generator=torch.Generator().manual_seed(0))
