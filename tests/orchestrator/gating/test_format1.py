"""Gates as format 1 stored them, in the situations that the kept store is too small to have."""

import pytest
import torch

from orchestrator.gating.kinds.linear.format1 import PooledMetric
from orchestrator.gating.kinds.linear.gate import LinearGate
from workloads.class_statistics import ClassStatistics
from workloads.settings import GateSettings

KIND = LinearGate(GateSettings())


def old_gate(x, labels, shifts=()):
    statistics = ClassStatistics.of(x, labels, 20)
    factor = statistics.factor / len(x) ** 0.5
    gate = {
        "means": statistics.means,
        "shifts": torch.stack([torch.zeros(x.shape[1]), *shifts]),
        "encoder": factor / (factor.square().sum(1, keepdim=True) + 1).sqrt(),
        "samples": torch.tensor(len(x)),
        "scale": torch.tensor(1.0),
    }
    return KIND.load(gate | {"usual_error": KIND.score(gate, x).mean()})


def task(generator, camera=0.0):
    labels = torch.arange(160) % 8
    means, look, noise = (torch.randn(rows, 300, generator=generator) for rows in (8, 1, 160))
    return 0.5 * means[labels] + camera * look + 0.3 * noise, labels


def test_its_statistics_are_recovered():
    x, labels = task(torch.Generator().manual_seed(0))
    real, recovered = ClassStatistics.of(x, labels, 20), ClassStatistics.load(old_gate(x, labels))
    torch.testing.assert_close(recovered.counts, real.counts)
    torch.testing.assert_close(recovered.factor, real.factor)
    assert float(recovered.squares.sum() / real.squares.sum()) == pytest.approx(1, abs=0.02)


def test_an_augmentation_that_makes_a_task_anothers_twin_is_left_to_the_other():
    (x, labels), shift = task(torch.Generator().manual_seed(0)), torch.ones(300)
    gates = [old_gate(x, labels, [shift, -shift]), old_gate(x + shift, labels)]
    metric = PooledMetric(gates, [1.0, 1.0])
    prototypes = list(map(metric.prototypes, gates))
    assert metric.similarities(x + shift, prototypes).argmax(1).all()
    assert not metric.similarities(x, prototypes).argmax(1).any()


@pytest.mark.parametrize(("camera", "least", "most"), [(0, 0, 0.25), (0.5, 0.6, 1)])
def test_a_centroid_counts_only_beyond_the_sampling_variance_of_classes(camera, least, most):
    generator = torch.Generator().manual_seed(0)
    gates = [old_gate(*task(generator, camera)) for _ in range(4)]
    metric = PooledMetric(gates, [1.0] * 4)
    assert all(least <= metric.prototypes(gate).centroid_reliability <= most for gate in gates[1:])
