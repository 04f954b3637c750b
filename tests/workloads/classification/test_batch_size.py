from types import SimpleNamespace

import pytest
import torch

from benchmarks.accuracy.streams import cached
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_workload
from tests.support import glyphs
from workloads.classifier import batch_size
from workloads.classifier.adapting import expert_schedule, expert_tuning
from workloads.classifier.batch_size import device_batch, global_batch, rate_factor
from workloads.hardware import CPU


@pytest.mark.parametrize(
    ("examples", "capacity", "batch", "factor"),
    [
        (40, 1024, 16, 1),
        (4800, 16, 16, 1),
        (4800, 64, 64, 2),
        (4800, 1024, 128, 8**0.5),
        (100_000, 1024, 1024, 8**0.5),
    ],
)
def test_the_batch_grows_with_the_data_and_the_workers(examples, capacity, batch, factor):
    assert (global_batch(examples, capacity), rate_factor(batch)) == (batch, factor)


def test_a_gpu_takes_as_many_images_as_fill_half_of_its_memory(monkeypatch):
    def forward(images):  # keeps a megabyte for each image, and four of weights
        return torch.ones(images, 1 << 18, requires_grad=True).sin() @ weights

    weights = torch.ones(1 << 18, 4)
    assert device_batch(CPU, forward) == 16
    for megabytes, images in [(10, 16), (100, 50), (10_000, 128)]:
        monkeypatch.setattr(batch_size, "free_gpu_memory", {CPU: megabytes << 20}.get)
        assert device_batch(CPU, forward) == images


@pytest.mark.parametrize("memory", [None, 1 << 40], ids=["four CPUs", "four GPUs"])
def test_workers_share_each_larger_batch_at_a_higher_rate(blank, tmp_path, monkeypatch, memory):
    monkeypatch.setattr(batch_size, "MIN_STEPS", 1)
    monkeypatch.setattr(batch_size, "free_gpu_memory", lambda _: memory)
    backbone = load_workload(Store(blank)).backbone
    cache = cached(glyphs("01", 80), tmp_path / "cache", backbone)
    _, tuning = expert_tuning(backbone, cache, 1, {}, expert_schedule(backbone))
    tuning.run(SimpleNamespace(workers=4, broadcast=lambda value: value, fit=lambda spec: None))

    examples = int(cache.training.sum())
    assert tuning.batch == (examples // 16 * 16 if memory else 64)
    assert tuning.parameter_groups()[0]["lr"] == pytest.approx(2e-3 * (tuning.batch / 16) ** 0.5)
    shards = [[len(labels) for _, labels in tuning.batches(0, rank, 4)] for rank in range(4)]
    assert shards == [shards[0]] * 4
    assert len(shards[0]) == tuning.steps_per_epoch
    assert examples <= 4 * sum(shards[0]) < examples + 4 * tuning.steps_per_epoch
