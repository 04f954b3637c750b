import pytest
import torch

from orchestrator import ExpertGateError
from orchestrator.learning.checkpoints import Checkpoint
from orchestrator.learning.trainer import TrainingLoop
from workloads.base import Plan


class Slope(torch.nn.Module):
    """A spec whose one weight climbs for as long as it is trained."""

    title, epochs, patience, steps_per_epoch = "climbing", 4, 3, 5

    def __init__(self, scores, scale=1.0):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.scores, self.scale, self.seen = iter(scores), scale, []

    @property
    def objective(self):
        return self

    def parameter_groups(self):
        return [{"params": [self.weight], "lr": 0.1}]

    def batches(self, epoch, rank, workers):
        return iter(range(self.steps_per_epoch))

    def forward(self, batch):
        return {"height": -self.weight * self.scale}

    def validate(self):
        self.seen.append(self.weight.item())
        return next(self.scores)


def test_the_best_epoch_is_kept():
    spec, steps = Slope([0, 0.2, 0.9, 0.5, 0.4]), []
    assert TrainingLoop(steps.append).fit(spec).score == 0.9
    assert spec.weight.item() == spec.seen[2] < spec.seen[3]
    assert steps[-1] == ("climbing", 20, 20)


def test_training_stops_early_when_it_does_not_better_its_start():
    scores = []
    TrainingLoop(lambda step: None, scores.append).fit(Slope([0.9, 0.5, 0.6, 0.7, 0.8]))
    assert scores == [0.5, 0.6, 0.7]


def test_diverged_weights_are_never_returned():
    with pytest.raises(ExpertGateError, match="diverged"):
        TrainingLoop(lambda step: None).fit(Slope([1], scale=float("nan")))


def test_a_run_that_is_cut_short_ends_as_it_would_have(tmp_path, monkeypatch):
    def two_specs(first, second, checkpoint=None):
        specs, loop = (
            [Slope(first), Slope(second)],
            TrainingLoop(steps.append, checkpoint=checkpoint),
        )
        specs[1].title = "climbing again"
        return [(loop.fit(spec), spec.weight.item()) for spec in specs]

    monkeypatch.setattr("orchestrator.learning.checkpoints.WORK_PER_SAVE", 0)
    steps, first, second = [], [0, 0.2, 0.9, 0.5, 0.4], [0, 0.1, 0.2, 0.3, 0.4]
    whole = two_specs(first, second)
    with pytest.raises(StopIteration):
        two_specs(first, second[:3], Checkpoint.of(tmp_path, "data", Plan()))
    assert two_specs([], second[3:], Checkpoint.of(tmp_path, "data", Plan())) == whole
    assert steps[-1] == ("climbing again, resumed after epoch 2", 10, 10)

    assert Checkpoint.of(tmp_path, "other data", Plan()).load() is None
    assert Checkpoint.of(tmp_path, "data", Plan(depth=3)).load() is None
    next(tmp_path.rglob("*.pt")).write_bytes(b"spoiled")
    assert two_specs(first, second, Checkpoint.of(tmp_path, "data", Plan())) == whole


def test_without_early_stopping_only_the_last_epoch_is_validated():
    spec = Slope([0.7])
    spec.patience = None
    assert TrainingLoop(lambda step: None).fit(spec).score == 0.7
    assert spec.seen == [spec.weight.item()]


def test_a_checkpoint_of_another_batch_size_is_not_resumed(tmp_path):
    def fit(scores, steps_per_epoch):
        (spec := Slope(scores)).steps_per_epoch = steps_per_epoch
        TrainingLoop(steps.append, checkpoint=Checkpoint.of(tmp_path, "data", Plan())).fit(spec)

    steps = []
    with pytest.raises(StopIteration):
        fit([0, 0.1], 5)
    fit([0, 0.1, 0.2, 0.3, 0.4], 2)
    assert steps[-1] == ("climbing", 8, 8)
