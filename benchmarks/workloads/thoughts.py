"""The thoughts workload on synthetic systems, against a dense MLP."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

from benchmarks.tables import Row, Tables
from benchmarks.workloads.branching import branching
from benchmarks.workloads.graphs import f1, pairs_of, true_graph
from benchmarks.workloads.pixels import from_pixels
from benchmarks.workloads.running import demo_rows, train_alone
from orchestrator.learning.trainer import TrainingLoop
from orchestrator.progress import Progress, begin, silent
from workloads.base import Plan, SavedExpert
from workloads.drill import Drill, Minibatch
from workloads.factors.autoencoder import mlp
from workloads.thoughts import synthetic
from workloads.thoughts.rules import Rules
from workloads.thoughts.workload import Thoughts

SEEDS = range(3)
EPISODES, FEW_EPISODES, TEST_EPISODES = 800, 20, 200
DENSE_STEPS = 4000
DENSE_DECAY = 0.1
DENSE_RATES = (1e-3, 3e-3, 1e-2)


def thoughts(scratch: Path, progress: Progress) -> Tables:
    workload, rows, transfer = Thoughts({}, {}), [], []
    for seed in SEEDS:
        begin(progress, f"thoughts, seed {seed}")
        episodes = synthetic.simulate(system := synthetic.make_system(seed), EPISODES, seed)
        log = synthetic.write_log(scratch / f"{seed}.csv", episodes)
        expert, dense = train_alone(workload, log, Plan(options={"seed": seed})), _dense(episodes)
        errors = {f"dense {name}": value for name, value in _errors(dense, system).items()}
        rows.append({"seed": seed} | score(expert, system) | errors)

        near = synthetic.perturb(system, 4, seed + 10)
        log = synthetic.write_log(
            scratch / f"near-{seed}.csv", synthetic.simulate(near, FEW_EPISODES, seed)
        )
        plans = {"none": Plan(), "finetune": Plan(expert), "lwf": Plan(expert, "lwf")}
        for method, plan in plans.items():
            scores = score(train_alone(workload, log, plan), near)
            transfer.append(
                {"transfer": method, "seed": seed} | {k: scores[k] for k in ("F1", "MSE")}
            )

    return {
        "Thoughts: 32 variables": rows,
        "Thoughts: four rules changed, and 100 rows": sorted(transfer, key=lambda r: r["transfer"]),
        "Thoughts: three worlds": demo_rows("thoughts", scratch, progress),
        "Thoughts: if/else rules": [branching(scratch, seed) for seed in SEEDS],
        "Thoughts: from pixels": [from_pixels(scratch / "pixels", progress)],
    }


@torch.no_grad()
def score(saved: SavedExpert, system: synthetic.Values) -> Row:
    rules = Rules.load(saved.weights)
    rows, future = pairs_of(synthetic.simulate(system, TEST_EPISODES, seed=100)).unbind(1)
    shuffled = future[np.random.default_rng(0).permutation(len(future)).tolist()]
    true, false = (-rules.z_scores(rows, each).abs().flatten() for each in (future, shuffled))
    auc = roc_auc_score([1] * len(true) + [0] * len(false), torch.cat([true, false]))
    graph = f1(saved.details["graph"], true_graph(system))
    return {"F1": graph, "verifier AUC": float(auc)} | _errors(rules, system)


@torch.no_grad()
def _errors(model: Callable[[Tensor], Tensor], system: synthetic.Values) -> dict[str, float]:
    """Return the MSE, also under a shift that draws all but a target's parents from N(2, 2²)."""
    rows, future = pairs_of(synthetic.simulate(system, TEST_EPISODES, seed=100)).unbind(1)
    noise = 2 + 2 * torch.randn(rows.shape, generator=torch.Generator().manual_seed(0))
    shifted = [
        model(rows.where(parents, noise))[:, at]
        for at, parents in enumerate(torch.tensor(system != 0))
    ]
    return {
        "MSE": float(F.mse_loss(model(rows), future)),
        "shifted MSE": float(F.mse_loss(torch.stack(shifted, 1), future)),
    }


class _Dense(nn.Module):
    def __init__(self, pairs: Tensor) -> None:
        super().__init__()
        self.network, self._pairs = mlp(pairs.shape[2], 256, 256, pairs.shape[2]), pairs

    def forward(self, batch: Minibatch) -> dict[str, Tensor]:
        rows, future = self._pairs[batch.rows].unbind(1)
        return {"error": F.mse_loss(self.network(rows), future)}


class _Decaying(Drill):
    def parameter_groups(self) -> list[dict[str, Any]]:
        return [group | {"weight_decay": DENSE_DECAY} for group in super().parameter_groups()]


def _dense(episodes: synthetic.Values) -> nn.Module:
    """Train the dense baseline, with more steps than ours and the best of three learning rates."""
    pairs = pairs_of(episodes)
    training, validation = torch.arange(len(pairs)).tensor_split([len(pairs) * 4 // 5])
    scores = {}
    for lr in DENSE_RATES:
        torch.manual_seed(0)
        spec = _Decaying("", model := _Dense(pairs), training, validation, DENSE_STEPS, 64, lr)
        scores[model.network] = TrainingLoop(silent).fit(spec).score
    return max(scores, key=scores.__getitem__)
