import pytest
import torch
from torch import nn

from workloads.base import Encoding
from workloads.classification.expert import Classifier


class SecondClassBranch(nn.Module):
    """A branch that always votes for the second class."""

    depth = 0

    def forward(self, activations):
        self.seen = activations.tolist()
        return torch.tensor([[0.0, 20.0]]).expand(len(activations), 2)


@pytest.mark.parametrize(("threshold", "labels", "seen"), [(0.9, "ab", [2]), (1, "bb", [1, 2])])
def test_the_branch_runs_only_below_the_early_exit_threshold(threshold, labels, seen):
    expert = Classifier(
        ["a", "b"], nn.Identity(), branch := SecondClassBranch(), (0.5, 0.5), threshold
    )
    encoding = Encoding(torch.tensor([[0.0, 0], [3, 0], [2, 0]]), torch.arange(3)[:, None])
    answers = expert.answer(encoding, torch.tensor([1, 2]))
    assert [answer["label"] for answer in answers] == list(labels)
    assert branch.seen == seen
