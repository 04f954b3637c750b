import pytest
import torch

from orchestrator.gating.gate import GateStack, fit_gate
from workloads.base import VALIDATION_ONLY, GateData
from workloads.rows import Rows
from workloads.settings import GateSettings

WIDTH = 24
SETTINGS = GateSettings(rank=6)


def cloud(world, count, seed=0, groups=3):
    """Points near a few means, spread mostly along four directions."""
    fixed, fresh = torch.Generator().manual_seed(world), torch.Generator().manual_seed(1000 + seed)
    means, axes = (torch.randn(rows, WIDTH, generator=fixed) for rows in (groups, 4))
    labels = torch.arange(count) % groups
    spread = torch.randn(count, 4, generator=fresh) @ axes / 2
    return means[labels] + spread + 0.3 * torch.randn(count, WIDTH, generator=fresh), labels


def fit(path, features, groups, folds=None):
    (rows := Rows(path)).append(features)
    folds = torch.arange(len(features)) % 5 if folds is None else folds
    return fit_gate(GateData(rows, groups, folds), SETTINGS)


def test_the_error_is_that_of_the_best_regularised_code(tmp_path):
    x, groups = cloud(0, 200)
    gate, _ = fit(tmp_path / "rows", x, groups)
    means = torch.stack([x[groups == group].mean(0) for group in range(3)])
    _, sizes, axes = torch.linalg.svd((x - means[groups]) / len(x) ** 0.5, full_matrices=False)
    decoder = axes[:6] * sizes[:6, None]
    probes, _ = cloud(1, 9)
    residuals = probes[:, None] - means
    codes = residuals @ decoder.T @ torch.linalg.inv(decoder @ decoder.T + torch.eye(6))
    expected = (residuals - codes @ decoder).square().sum(2) + codes.square().sum(2)
    assert torch.allclose(GateStack([gate]).errors(probes)[:, 0], expected.amin(1), rtol=1e-3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_stacked_gates_score_as_they_do_alone(tmp_path, device):
    gates = [fit(tmp_path / f"{w}", *cloud(w, 60, groups=w + 1))[0] for w in range(4)]
    probes = torch.cat([cloud(w, 5, seed=1, groups=w + 1)[0] for w in range(4)])
    together = GateStack(gates, torch.device(device)).errors(probes)
    alone = torch.cat([GateStack([gate]).errors(probes) for gate in gates], 1)
    assert torch.allclose(together, alone, atol=1e-3)
    assert together.argmin(1).tolist() == torch.arange(4).repeat_interleave(5).tolist()


def test_the_threshold_admits_fresh_inputs_of_its_own_task_only(tmp_path):
    gate, _ = fit(tmp_path / "rows", *cloud(0, 300))
    own, other = (GateStack([gate]).errors(cloud(world, 1000, seed=1)[0]) for world in (0, 1))
    assert 0.95 < (own <= gate.threshold).float().mean() < 1
    assert (other > gate.threshold).float().mean() > 0.95


def test_held_out_errors_do_not_flatter_a_small_gate(tmp_path):
    x, groups = cloud(0, 15)
    gate, held_out = fit(tmp_path / "rows", x, groups)
    assert held_out.mean() > 1.5 * GateStack([gate]).errors(x).mean()


def test_nothing_is_fitted_to_the_users_validation_data(tmp_path):
    x, groups = cloud(0, 60)
    folds = torch.arange(60) % 5
    alone, _ = fit(tmp_path / "alone", x, groups, folds)
    aside = torch.cat([folds, torch.full((60,), VALIDATION_ONLY)])
    both, _ = fit(tmp_path / "both", torch.cat([x, x + 5]), groups.repeat(2), aside)
    assert torch.equal(both.means, alone.means)
