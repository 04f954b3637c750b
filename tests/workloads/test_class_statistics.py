import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from workloads.base import ClassMapping
from workloads.class_statistics import ClassStatistics
from workloads.discriminant import Discriminant
from workloads.rows import Rows

WIDTH = 12


def samples(count, seed=0, classes=3):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (count,), generator=generator)
    return torch.randn(count, WIDTH, generator=generator) + labels[:, None], labels


def assert_same(one, other, atol=2e-3):
    for name in ("counts", "means", "squares"):
        torch.testing.assert_close(getattr(one, name), getattr(other, name), atol=atol, rtol=1e-3)
    scatters = (each.factor.T @ each.factor for each in (one, other))
    torch.testing.assert_close(*scatters, atol=10 * atol, rtol=1e-3)


@pytest.mark.parametrize("count", [8, 200], ids=["fewer samples than features", "more"])
def test_they_are_the_means_and_the_leading_scatter(tmp_path, count):
    x, labels = samples(count)
    (rows := Rows(tmp_path / "x")).append(x)
    statistics = ClassStatistics.of(rows, labels, rank=4)
    means = torch.stack([x[labels == label].mean(0) for label in range(3)])
    _, sizes, axes = torch.linalg.svd(residuals := x - means[labels], full_matrices=False)
    factor = sizes[:4, None] * axes[:4]
    assert_same(
        statistics,
        ClassStatistics(labels.bincount().float(), means, factor, residuals.square().sum(0)),
    )
    assert statistics.factor.norm(dim=1).diff().min() >= 0


@given(st.integers(2, 60), st.integers(1, 59), st.integers(0, 100))
def test_parts_add_up_to_the_whole_in_any_order_and_subtract_from_it(count, cut, seed):
    x, labels = samples(count, seed)
    first = torch.arange(count) < 1 + cut % (count - 1)
    whole, one, other = (ClassStatistics.of(x, labels, WIDTH, m) for m in (None, first, ~first))
    assert_same(one + other, whole)
    assert_same(other + one, whole)
    assert_same(whole - other, one)


def test_pooling_tasks_is_learning_their_classes_together():
    (x, labels), (y, others) = samples(30), samples(40, seed=1)
    parts = [ClassStatistics.of(x, labels, WIDTH), ClassStatistics.of(y, others, WIDTH)]
    together = ClassStatistics.of(torch.cat([x, y]), torch.cat([labels, 3 + others]), WIDTH)
    assert_same(ClassStatistics.pool(parts, WIDTH), together)


def test_they_survive_the_store():
    statistics = ClassStatistics.of(*samples(50), rank=4)
    assert_same(ClassStatistics.load(statistics.save("a."), "a."), statistics, atol=0.01)


def accuracy(train, test, blocks=()):
    statistics = ClassStatistics.of(*train, rank=32)
    logits = Discriminant(statistics, blocks).head(statistics)(test[0])
    return (logits.argmax(1) == test[1]).float().mean()


def test_a_block_of_noise_does_little_harm():
    generator = torch.Generator().manual_seed(0)
    means = torch.cat([0.8 * torch.randn(5, 20, generator=generator), torch.zeros(5, 600)], 1)

    def draw(count):
        labels = torch.arange(count) % 5
        return means[labels] + torch.randn(count, 620, generator=generator), labels

    train, test = draw(40), draw(1000)
    assert accuracy(train, test, blocks=(20,)) > accuracy(train, test) + 0.15


def test_a_small_class_keeps_its_inputs_beside_a_large_one():
    generator = torch.Generator().manual_seed(0)
    means, labels = 0.2 * torch.randn(4, 400, generator=generator), torch.arange(600) % 3
    labels[:4] = 3
    train = means[labels] + torch.randn(600, 400, generator=generator), labels
    test = means[3] + torch.randn(300, 400, generator=generator), torch.full((300,), 3)
    assert accuracy(train, test) > 0.75


def test_one_sample_of_each_class_and_dead_features_are_enough():
    x = torch.cat([torch.eye(3), torch.zeros(3, 5)], 1)
    assert accuracy((x, torch.arange(3)), (x + 0.01, torch.arange(3)), blocks=(3,)) == 1


@given(st.permutations(range(4)), st.integers(0, 100))
def test_additions_and_corrections_in_any_order_give_the_statistics_of_the_whole(order, seed):
    x, labels = samples(80, seed, classes=4)
    first, wrong = torch.arange(80) < 20, (labels + 1) % 4
    statistics = ClassStatistics.of(x, torch.cat([wrong[:79], torch.tensor([3])]), WIDTH, first)
    for part in order:
        mask = torch.arange(80) // 20 == part
        if part == 0:
            statistics = statistics.excluding(x[first], wrong[first])
        statistics = statistics.including(x, labels, mask)
    assert_same(statistics, ClassStatistics.of(x, labels, WIDTH), atol=0.01)


def test_merging_classes_is_learning_them_as_one_and_dropping_keeps_the_covariance():
    x, labels = samples(90)
    whole = ClassStatistics.of(x, labels, WIDTH)
    merged = whole.relabel(ClassMapping("ab", [1, 0, 1]))
    assert_same(merged, ClassStatistics.of(x, (labels != 1).long(), WIDTH))
    dropped = whole.relabel(ClassMapping.between("abc", "ac"))
    torch.testing.assert_close(dropped.means, whole.means[[0, 2]])
    torch.testing.assert_close(dropped.squares / dropped.samples, whole.squares / whole.samples)


def test_a_large_pool_keeps_the_directions_that_its_parts_share():
    generator = torch.Generator().manual_seed(0)
    spread = torch.cat([torch.full((8,), 10.0), torch.ones(292)])
    samples = torch.randn(8, 400, 300, generator=generator) * spread
    parts = [ClassStatistics.of(each, torch.zeros(400).long(), 200) for each in samples]
    exact, pooled = (
        sum(part.factor.T @ part.factor for part in parts),
        ClassStatistics.pool(parts, 8),
    )
    assert (pooled.factor.T @ pooled.factor - exact).norm() < 0.1 * exact.norm()
