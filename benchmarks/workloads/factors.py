"""Controllable factors in the grid worlds, against a plain autoencoder."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.tables import Row, Tables
from benchmarks.workloads.running import cached, demo_rows, train_alone
from orchestrator.learning.trainer import TrainingLoop
from orchestrator.progress import Progress, begin, silent
from workloads.base import Plan, SavedExpert
from workloads.drill import Drill, Minibatch
from workloads.factors import gridworld
from workloads.factors.autoencoder import Autoencoder
from workloads.factors.cache import TransitionCache
from workloads.factors.expert import FactorsExpert
from workloads.factors.metrics import mutual_information_gap, worst_correlation
from workloads.factors.queries import Query
from workloads.factors.states import to_state
from workloads.factors.training import (
    BATCH,
    LEARNING_RATE,
    FactorOptions,
    Objective,
    action_effects,
)
from workloads.factors.workload import Factors
from workloads.pictures import decode_png

SEEDS = range(3)
ROWS = 10_000
WALKS, LENGTH = 500, 4
UNSEEN = 0.2
WORLD = "square"


def factors(scratch: Path, progress: Progress) -> Tables:
    workload, rows, unseen = Factors({}, {}), [], []
    for seed in SEEDS:
        begin(progress, f"factors, seed {seed}")
        log = gridworld.write_log(scratch / f"{seed}.parquet", WORLD, ROWS, seed)
        experts = {
            form: train_alone(workload, log, Plan(options={"form": form, "seed": seed}))
            for form in ("discrete", "continuous")
        } | {"plain autoencoder": _plain(log, seed)}
        rows += [{"method": name, "seed": seed} | score(saved) for name, saved in experts.items()]

        order = np.random.default_rng(seed).permutation(gridworld.STATES)
        absent, present = np.split(order, [int(UNSEEN * len(order))])
        log = gridworld.write_log(scratch / f"part-{seed}.parquet", WORLD, ROWS, seed, present)
        expert = train_alone(workload, log, Plan(options={"seed": seed}))
        unseen.append({"seed": seed} | score(expert, absent))

    return {
        "Factors: the square": sorted(rows, key=lambda row: row["method"]),
        "Factors: states not seen in training": unseen,
        "Factors: three worlds": demo_rows("factors", scratch, progress),
    }


def score(saved: SavedExpert, starts: gridworld.State = gridworld.STATES) -> Row:
    """Measure disentanglement on these states, and accuracy on unblocked walks from them."""
    rng, ends, moves = np.random.default_rng(0), [], []
    queries: list[Query] = []
    while len(queries) < WALKS:
        start, actions = rng.choice(starts), rng.choice(list(gridworld.ACTIONS), LENGTH).tolist()
        path = start + np.cumsum([gridworld.ACTIONS[action] for action in actions], 0)
        if (path >= 0).all() and (path < gridworld.LEVELS).all():
            queries.append(Query(_state(start), actions, _state(path[-1])))
            ends.append(path[-1])
            moves.append(path[-1] - start)
    queries += [Query(_state(start)) for start in starts]
    answers = FactorsExpert(saved).answer(
        Factors({}, {}).encode(queries), torch.arange(len(queries))
    )

    learned, true = (
        np.array([answer["factors"] for answer in answers[WALKS:]]),
        starts.astype(float),
    )
    recovered = [_net(answer["actions"]) for answer in answers[:WALKS]]
    drawn = torch.stack(
        [decode_png(answer["pictures"]["after"]) / 255 for answer in answers[:WALKS]]
    )
    gallery = torch.stack(list(map(_state, gridworld.STATES)))
    nearest = gridworld.STATES[torch.cdist(drawn.flatten(1), gallery.flatten(1)).argmin(1).numpy()]
    return {
        "factors": learned.shape[1],
        "worst correlation": worst_correlation(learned, true),
        "MIG": mutual_information_gap(learned, true),
        "four-step recovery": float(np.equal(recovered, moves).all(1).mean()),
        "four-step prediction": float(np.equal(nearest, ends).all(1).mean()),
    }


class _Plain(Objective):
    def forward(self, batch: Minibatch) -> dict[str, Tensor]:
        return {"reconstruction": super().forward(batch)["reconstruction"]}


def _plain(log: Path, seed: int) -> SavedExpert:
    """Train the baseline: the same network, steps and read-out, given the number of factors."""
    torch.manual_seed(seed)
    with cached(Factors({}, {}), log) as folder:
        cache, count = TransitionCache(folder), len(gridworld.FACTORS)
        model, rows = (
            Autoencoder(*cache.mean_and_std(), count),
            (cache.training, cache.validation),
        )
        TrainingLoop(silent).fit(
            Drill("", _Plain(cache, model), *rows, FactorOptions().steps, BATCH, LEARNING_RATE)
        )
        weights = {"directions": torch.eye(count), "effects": action_effects(model, cache)}
    return SavedExpert(model.state_dict() | weights, {"actions": cache.names})


def _state(state: gridworld.State) -> Tensor:
    return to_state(gridworld.draw(WORLD, state))


def _net(counts: dict[str, int]) -> gridworld.State:
    return sum(
        (n * np.array(gridworld.ACTIONS[name]) for name, n in counts.items()), np.zeros(3, int)
    )
