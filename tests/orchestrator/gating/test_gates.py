import itertools

import pytest
import torch

from orchestrator import ExpertGateError
from orchestrator.gating.kinds import KINDS, gate_kind
from orchestrator.gating.kinds.base import GateStack, OldGate, Shares
from orchestrator.gating.kinds.linear.reranker import pooled_discriminant, rerank_logits
from orchestrator.gating.kinds.linear.statistics import covariance_factor
from workloads.base import VALIDATION_ONLY, Augmentation, GateData
from workloads.class_statistics import ClassStatistics
from workloads.rows import Rows
from workloads.settings import GateSettings

WIDTH = 24


def cloud(world, count, seed=0, groups=3):
    """Points near a few means, spread mostly along four directions."""
    fixed, fresh = torch.Generator().manual_seed(world), torch.Generator().manual_seed(1000 + seed)
    means, axes = (torch.randn(rows, WIDTH, generator=fixed) for rows in (groups, 4))
    labels = torch.arange(count) % groups
    along = torch.randn(count, 4, generator=fresh) @ axes / 2
    return means[labels] + along + 0.3 * torch.randn(count, WIDTH, generator=fresh), labels


def kind_of(kind="linear", **settings):
    return gate_kind(GateSettings(kind=kind, **{"rank": 6} | settings))


def stacked(gates, kind="linear", device="cpu"):
    return GateStack.concatenate(list(map(kind_of(kind).pack, gates)), torch.device(device))


def known_share(gate, x, **settings):
    return kind_of(**settings).novelty(gate, x).known.float().mean()


def likeliest(gates, x):
    discriminant = pooled_discriminant(gates, GateSettings())
    prototypes = [discriminant.prototypes(ClassStatistics.load(gate)) for gate in gates]
    return rerank_logits(discriminant, x, prototypes, stacked(gates).errors(x)).argmax(1)


@pytest.fixture
def fit(tmp_path):
    numbers = itertools.count()

    def call(features, groups, folds=None, kind="linear", shifts=(), **settings):
        (rows := Rows(tmp_path / str(next(numbers)))).append(features)
        folds = torch.arange(len(features)) % 5 if folds is None else folds
        some = torch.arange(len(features) // 2)
        shifted = [Augmentation(some, features[some] + shift) for shift in shifts]
        return kind_of(kind, **settings).fit(GateData(rows, groups, folds, shifted))

    return call


def test_the_error_is_that_of_the_best_regularised_code(fit):
    x, groups = cloud(0, 200)
    gate, *_ = fit(x, groups)
    means = torch.stack([x[groups == group].mean(0) for group in range(3)])
    _, sizes, axes = torch.linalg.svd((x - means[groups]) / len(x) ** 0.5, full_matrices=False)
    decoder = axes[:6] * sizes[:6, None]
    probes, _ = cloud(1, 9)
    residuals = probes[:, None] - means
    codes = residuals @ decoder.T @ torch.linalg.inv(decoder @ decoder.T + torch.eye(6))
    expected = (residuals - codes @ decoder).square().sum(2) + codes.square().sum(2)
    errors = kind_of().score(gate, probes)
    assert torch.allclose(errors, gate["scale"] * expected.amin(1), rtol=2e-3)
    factor = covariance_factor(gate)
    assert torch.allclose(factor.T @ factor, decoder.T @ decoder, atol=3e-3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", KINDS)
def test_stacked_gates_score_as_they_do_alone(fit, kind, device):
    gates = [fit(*cloud(w, 60, groups=w + 2), kind=kind, rank=WIDTH)[0] for w in range(3)]
    probes = torch.cat([cloud(w, 5, seed=1, groups=w + 2)[0] for w in range(3)])
    together = stacked(gates, kind, device).errors(probes)
    alone = torch.stack([kind_of(kind).score(gate, probes) for gate in gates], 1)
    assert torch.allclose(together, alone, atol=1e-3)
    assert together.argmin(1).tolist() == torch.arange(3).repeat_interleave(5).tolist()


def test_gates_of_very_different_sizes_give_comparable_errors(fit):
    small, large = (fit(*cloud(0, count))[0] for count in (20, 4000))
    fresh, _ = cloud(0, 1000, seed=1)
    errors = stacked([small, large]).errors(fresh).mean(0)
    assert errors[0] / small["scale"] > 1.35 * errors[1] / large["scale"]
    assert 0.8 < errors[0] / errors[1] < 1.2


def test_a_gate_recognises_fresh_inputs_of_its_own_task_only(fit):
    gate, *_ = fit(*cloud(0, 300))
    own, other = (known_share(gate, cloud(world, 1000, seed=1)[0]) for world in (0, 1))
    assert 0.94 < own < 1
    assert other < 0.05


def test_a_gate_recognises_augmented_inputs_only_if_fitted_with_that_augmentation(fit):
    shift = torch.ones(WIDTH)
    shifted = cloud(0, 500, seed=1)[0] + shift
    plain, told = (fit(*cloud(0, 300), shifts=shifts)[0] for shifts in ([], [shift]))
    assert known_share(plain, shifted) < 0.05
    assert known_share(told, shifted) > 0.9


def test_novelty_in_a_low_variance_part_of_the_features_is_noticed(fit):
    quiet = torch.cat([torch.ones(12), torch.full((12,), 0.02)])
    (x, groups), (fresh, _) = cloud(0, 300), cloud(0, 200, seed=1)
    strange = fresh * quiet + 0.1 * (quiet < 1)
    whole, parted = (
        known_share(fit(x * quiet, groups, feature_splits=at)[0], strange, feature_splits=at)
        for at in [(), (12,)]
    )
    assert parted < 0.1 < 0.8 < whole


def test_nothing_is_fitted_to_the_users_validation_data(fit):
    x, groups = cloud(0, 60)
    folds = torch.arange(60) % 5
    aside = torch.cat([folds, torch.full((60,), VALIDATION_ONLY)])
    both, *_ = fit(torch.cat([x, x + 5]), groups.repeat(2), aside)
    assert torch.equal(both["means"], fit(x, groups, folds)[0]["means"])


def test_a_pooled_discriminant_tells_look_alike_tasks_apart_better_than_their_own_gates(fit):
    """Five tasks of four classes each, all with the same spread and too few samples to learn it."""
    generator = torch.Generator().manual_seed(0)
    means = 0.3 * torch.randn(20, 100, generator=generator)
    axes = 0.5 * torch.randn(40, 100, generator=generator)

    def draw(classes):
        return means[classes] + torch.randn(len(classes), 40, generator=generator) @ axes / 3

    labels = torch.arange(40) % 4
    gates = [fit(draw(labels + 4 * task), labels, rank=40)[0] for task in range(5)]
    classes = torch.arange(1000) % 20
    x = draw(classes)
    alone = (stacked(gates).errors(x).argmin(1) != classes // 4).sum()
    assert (likeliest(gates, x) != classes // 4).sum() < alone / 2


def test_inputs_of_an_augmentation_go_to_the_task_that_has_them_as_its_own(fit):
    shift = torch.ones(WIDTH)
    (x, groups), (twin, _), (fresh, _) = (cloud(0, 300, seed) for seed in range(3))
    gates = [
        fit(x, groups, shifts=[shift, shift])[0],
        fit(twin + shift, groups, shifts=[shift, shift])[0],
    ]
    assert likeliest(gates, fresh + shift).float().mean() > 0.95
    assert likeliest(gates, fresh).float().mean() < 0.05


def test_an_input_amid_the_classes_is_novel_though_it_is_reconstructed_well(fit):
    generator, labels = torch.Generator().manual_seed(0), torch.arange(400) % 4
    means = 0.3 * torch.randn(4, 400, generator=generator)
    gate, *_ = fit(means[labels] + torch.randn(400, 400, generator=generator) / 2, labels)
    between = means.mean(0) + torch.randn(200, 400, generator=generator) / 2.5
    assert kind_of().score(gate, between).mean() < gate["usual_error"] / gate["scale"]
    assert known_share(gate, between) < 0.05


@pytest.mark.parametrize(("world", "least", "most"), [(0, 0.3, 0.7), (1, 0, 0.01)])
def test_a_twin_is_confused_with_its_task_and_a_stranger_is_not(fit, tmp_path, world, least, most):
    x, groups = cloud(world, 300, seed=1)
    (rows := Rows(tmp_path / "new")).append(x)
    old, data = OldGate(fit(*cloud(0, 300))[0], 300), GateData(rows, groups, torch.arange(300) % 5)
    shares = kind_of().estimate_overlap({"old": old}, fit(x, groups)[0], data)
    assert least <= shares.get("old", Shares(0)).confusion <= most


def test_tasks_of_one_group_each_are_told_apart(fit):
    clouds = [cloud(world, 200, groups=1) for world in range(3)]
    gates = [fit(*made)[0] for made in clouds]
    found = likeliest(gates, torch.cat([cloud(world, 50, 1, groups=1)[0] for world in range(3)]))
    assert found.tolist() == [0] * 50 + [1] * 50 + [2] * 50


def test_a_gaussian_gate_refuses_more_features_than_it_holds(fit):
    with pytest.raises(ExpertGateError, match=r"24 features, and .* gates hold 23"):
        fit(*cloud(0, 60), kind="gaussian", rank=WIDTH - 1)


def test_tasks_with_one_mean_but_other_directions_take_nothing_from_each_other(fit, tmp_path):
    def centred(world, seed):
        axes = 2 * torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(world))
        noise = torch.randn(300, 4 + WIDTH, generator=torch.Generator().manual_seed(100 + seed))
        return noise[:, :4] @ axes + 0.3 * noise[:, 4:]

    def share(world):
        (rows := Rows(tmp_path / f"world {world}")).append(x := centred(world, seed=1))
        data = GateData(rows, groups, torch.arange(300) % 5)
        new = fit(x, groups).weights
        return kind_of().estimate_overlap({"old": OldGate(old, 300)}, new, data)["old"].forgetting

    old, *_ = fit(centred(0, seed=0), groups := torch.zeros(300, dtype=torch.long))
    assert (share(0), share(1)) == (pytest.approx(0.5, abs=0.1), pytest.approx(0, abs=0.05))
