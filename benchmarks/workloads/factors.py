"""Controllable factors in the drawn worlds, beside a plain autoencoder."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.tables import Row, Tables
from benchmarks.workloads.running import cached, demo_rows, train_alone
from orchestrator.learning.loop import Loop
from orchestrator.progress import Progress, begin, silent
from workloads.base import Plan, SavedExpert
from workloads.drill import Drill, Step
from workloads.factors import worlds
from workloads.factors.autoencoder import Autoencoder
from workloads.factors.cache import Experience
from workloads.factors.expert import Controls
from workloads.factors.queries import Query
from workloads.factors.scores import mutual_information_gap, worst_correlation
from workloads.factors.states import to_state
from workloads.factors.training import BATCH, RATE, FactorOptions, Objective, effects_of
from workloads.factors.workload import Factors
from workloads.pictures import pixels_of

SEEDS = range(3)
ROWS = 10_000
WALKS, LENGTH = 500, 4
UNSEEN = 0.2
WORLD = "square"


def factors(scratch: Path, progress: Progress) -> Tables:
    workload, rows, unseen = Factors({}, {}), [], []
    for seed in SEEDS:
        begin(progress, f"factors, seed {seed}")
        log = worlds.write_log(scratch / f"{seed}.parquet", WORLD, ROWS, seed)
        experts = {
            form: train_alone(workload, log, Plan(options={"form": form, "seed": seed}))
            for form in ("discrete", "continuous")
        } | {"plain autoencoder": _plain(log, seed)}
        rows += [{"method": name, "seed": seed} | score(own) for name, own in experts.items()]

        order = np.random.default_rng(seed).permutation(worlds.STATES)
        absent, present = np.split(order, [int(UNSEEN * len(order))])
        log = worlds.write_log(scratch / f"part-{seed}.parquet", WORLD, ROWS, seed, present)
        expert = train_alone(workload, log, Plan(options={"seed": seed}))
        unseen.append({"seed": seed} | score(expert, absent))

    return {
        "Factors: the square": sorted(rows, key=lambda row: row["method"]),
        "Factors: states not seen in training": unseen,
        "Factors: three worlds": demo_rows("factors", scratch, progress),
    }


def score(saved: SavedExpert, starts: worlds.State = worlds.STATES) -> Row:
    """On these states, and on walks from them in which no action is blocked."""
    rng, ends, moves = np.random.default_rng(0), [], []
    queries: list[Query] = []
    while len(queries) < WALKS:
        start, actions = rng.choice(starts), rng.choice(list(worlds.ACTIONS), LENGTH).tolist()
        path = start + np.cumsum([worlds.ACTIONS[action] for action in actions], 0)
        if (path >= 0).all() and (path < worlds.LEVELS).all():
            queries.append(Query(_state(start), actions, _state(path[-1])))
            ends.append(path[-1])
            moves.append(path[-1] - start)
    queries += [Query(_state(start)) for start in starts]
    answers = Controls(saved).answer(Factors({}, {}).encode(queries), torch.arange(len(queries)))

    learned, true = np.array([own["factors"] for own in answers[WALKS:]]), starts.astype(float)
    recovered = [_net(own["actions"]) for own in answers[:WALKS]]
    drawn = torch.stack([pixels_of(own["pictures"]["after"]) / 255 for own in answers[:WALKS]])
    gallery = torch.stack(list(map(_state, worlds.STATES)))
    nearest = worlds.STATES[torch.cdist(drawn.flatten(1), gallery.flatten(1)).argmin(1).numpy()]
    return {
        "factors": learned.shape[1],
        "worst correlation": worst_correlation(learned, true),
        "MIG": mutual_information_gap(learned, true),
        "four-step recovery": float(np.equal(recovered, moves).all(1).mean()),
        "four-step prediction": float(np.equal(nearest, ends).all(1).mean()),
    }


class _Plain(Objective):
    def forward(self, step: Step) -> dict[str, Tensor]:
        return {"reconstruction": super().forward(step)["reconstruction"]}


def _plain(log: Path, seed: int) -> SavedExpert:
    """The same network, steps and read-out, and told the number of factors."""
    torch.manual_seed(seed)
    with cached(Factors({}, {}), log) as folder:
        experience, count = Experience(folder), len(worlds.FACTORS)
        model, rows = (
            Autoencoder(*experience.standardiser(), count),
            (experience.training, experience.validation),
        )
        Loop(silent).fit(
            Drill("", _Plain(experience, model), *rows, FactorOptions().steps, BATCH, RATE)
        )
        weights = {"directions": torch.eye(count), "effects": effects_of(model, experience)}
    return SavedExpert(model.state_dict() | weights, {"actions": experience.names})


def _state(state: worlds.State) -> Tensor:
    return to_state(worlds.draw(WORLD, state))


def _net(counts: dict[str, int]) -> worlds.State:
    return sum((n * np.array(worlds.ACTIONS[name]) for name, n in counts.items()), np.zeros(3, int))
