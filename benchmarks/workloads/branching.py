"""Tests a second, value-dependent stage of attention on a system of if/else rules."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.tables import Row
from benchmarks.workloads.graphs import f1, pairs_of, true_graph
from benchmarks.workloads.running import train_alone
from orchestrator.learning.trainer import TrainingLoop
from orchestrator.progress import silent
from workloads.base import Plan
from workloads.drill import Drill, Minibatch
from workloads.thoughts import synthetic
from workloads.thoughts.rules import MAX_PARENTS, BatchedMLP, Rules
from workloads.thoughts.workload import Thoughts

VARIABLES = 16


class ParentMixture(nn.Module):
    """For each target, a mixture of one-parent MLPs, gated by the values of all its parents."""

    def __init__(self, parents: Tensor, pairs: Tensor) -> None:
        super().__init__()
        self.gate = BatchedMLP(parents.numel(), MAX_PARENTS)
        self.predict = BatchedMLP(parents.numel(), 1)
        self._parents, self._pairs = parents, pairs

    def branches(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """[batch, targets, ATTENDED]: each parent's log weight, and its prediction."""
        values, shape = rows[:, self._parents] * (self._parents >= 0), self._parents.shape
        logits = self.gate(values.repeat_interleave(MAX_PARENTS, 1)).unflatten(1, shape)
        weights = logits.masked_fill(self._parents < 0, -1e9).log_softmax(2)
        return weights, self.predict(values.flatten(1)[..., None]).unflatten(1, shape)

    def forward(self, batch: Minibatch) -> dict[str, Tensor]:
        rows, future = self._pairs[batch.rows].unbind(1)
        (weights, means), log_stds = self.branches(rows), self.predict.log_std.view(-1, MAX_PARENTS)
        likelihoods = (
            weights - ((future[..., None] - means) / log_stds.exp()).square() / 2 - log_stds
        )
        return {"surprise": -likelihoods.logsumexp(2).mean()}


def branching(scratch: Path, seed: int) -> Row:
    """Each variable follows one parent if a third is above zero, and another if not."""
    rng = np.random.default_rng(seed)
    test, yes, no = np.array([rng.choice(VARIABLES, 3, False) for _ in range(VARIABLES)]).T
    signs = rng.choice([-1.5, 1.5], (2, VARIABLES))

    def simulate(episodes: int) -> synthetic.Values:
        rows = [rng.normal(size=(episodes, VARIABLES))]
        for _ in range(synthetic.STEPS):
            x = rows[-1]
            drive = np.where(x[:, test] > 0, signs[0] * x[:, yes], signs[1] * x[:, no])
            rows.append(1.3 * np.tanh(drive) + rng.normal(0, synthetic.NOISE, x.shape))
        return np.stack(rows, 1)

    log = synthetic.write_log(scratch / f"branching-{seed}.csv", episodes := simulate(800))
    expert = train_alone(Thoughts({}, {}), log, Plan(options={"seed": seed}))
    rules, pairs = Rules.load(expert.weights), pairs_of(episodes)
    training, validation = torch.arange(len(pairs)).tensor_split([len(pairs) * 4 // 5])
    mixture = ParentMixture(rules.parents, pairs)
    TrainingLoop(silent).fit(Drill("", mixture, training, validation, 1500, 64, 1e-2))

    rows, future = pairs_of(simulate(200)).unbind(1)
    with torch.no_grad():
        weights, means = mixture.branches(rows)
        errors = [
            (predicted - future).square().mean()
            for predicted in (rules(rows), (weights.exp() * means).sum(2))
        ]
    chosen = rules.parents[torch.arange(VARIABLES), weights.argmax(2)].numpy()
    edges = np.eye(VARIABLES)[test] + np.eye(VARIABLES)[yes] + np.eye(VARIABLES)[no]
    return {
        "seed": seed,
        "F1, by names": f1(expert.details["graph"], true_graph(edges)),
        "MSE, by names": float(errors[0]),
        "MSE, by values": float(errors[1]),
        "right branch": float((chosen == np.where(rows.numpy()[:, test] > 0, yes, no)).mean()),
    }
