import pytest
import torch

from orchestrator.gating.kinds.base import GateStack
from orchestrator.gating.kinds.gaussian import GaussianGate
from workloads.base import GateData
from workloads.rows import Rows
from workloads.settings import GateSettings


def draw(seed, slope=1.0, noise=0.1, count=500):
    x, error, other = torch.randn(3, count, generator=torch.Generator().manual_seed(seed))
    return torch.stack([x, slope * x + noise * error, noise * other, x * torch.nan], 1)


@pytest.fixture
def routes(tmp_path_factory):
    kind = GaussianGate(GateSettings(rank=4))

    def fit(features):
        (rows := Rows(tmp_path_factory.mktemp("gate") / "features")).append(features)
        folds = torch.arange(len(features)) % 5
        data = GateData(rows, torch.zeros_like(folds), folds)
        return kind.pack(kind.fit(data).weights)

    return lambda tasks, x: GateStack.concatenate([*map(fit, tasks)]).errors(x).argmin(1).float()


def test_units_and_offsets_do_not_matter(routes):
    scale, offset = torch.tensor([1e-5, 50, 1e7, 1]), torch.tensor([0, 101325, 0, 0])
    tasks, inputs = [draw(0), draw(1, slope=-1)], draw(2)
    plain = routes(tasks, inputs)
    assert plain.mean() < 0.1
    scaled = routes([x * scale + offset for x in tasks], inputs * scale + offset)
    assert (scaled == plain).float().mean() > 0.99


def test_a_noisy_task_does_not_swallow_a_quiet_one(routes):
    tasks = [draw(0, noise=0.05), draw(1, noise=1)]
    assert routes(tasks, draw(2, noise=0.05)).mean() < 0.05
    assert routes(tasks, draw(2, noise=1)).mean() > 0.95


def test_an_input_goes_to_the_task_with_its_features(routes):
    def wider(seed):
        return draw(seed).nan_to_num(7)

    assert routes([draw(0), wider(0)], draw(1)).mean() == 0
    assert routes([draw(0), wider(0)], wider(1)).mean() == 1
