"""Runs the thoughts workload on the factors that a factors expert extracts from pixels."""

import csv
from pathlib import Path

import numpy as np

from benchmarks.tables import Row
from benchmarks.workloads.graphs import f1
from benchmarks.workloads.running import learn_each
from orchestrator import Ensemble
from orchestrator.progress import Progress
from workloads.base import Json
from workloads.factors import gridworld

TRUE_GRAPH = {"x": ["y"], "y": ["x", "brightness"], "brightness": ["x"]}
STEPS = 5
NOISE_RATE = 0.1


def advance(state: gridworld.State, rng: np.random.Generator) -> gridworld.State:
    """Advance the square by its own dynamics, with an occasional random offset of one."""
    x, y, brightness = state
    after = np.array([y, 7 - x + 2 * (brightness - 2), round(x * 4 / 7)])
    noise = rng.choice([-1, 0, 1], 3, p=[NOISE_RATE / 2, 1 - NOISE_RATE, NOISE_RATE / 2])
    moved: gridworld.State = (after + noise).clip(0, gridworld.LEVELS - 1)
    return moved


def from_pixels(scratch: Path, progress: Progress) -> Row:
    log = gridworld.write_log(scratch / "square.parquet", "square", 10_000, seed=0)
    encoder, learned = learn_each(scratch / "factors", "factors", {"square": log}, progress)
    raised_by = learned["square"]["factors"]
    names = [
        gridworld.FACTORS[np.flatnonzero(gridworld.ACTIONS[action])[0]] for action in raised_by
    ]

    for seed, (split, episodes) in enumerate({"train": 400, "test": 100}.items()):
        _write(encoder, scratch / "drifting" / f"{split}.csv", names, episodes, seed)
    tasks = {"drifting": scratch / "drifting"}
    forecaster, learned = learn_each(scratch / "thoughts", "thoughts", tasks, progress)
    metrics: Json = dict(forecaster.evaluate(tasks))
    answer: Json = dict(forecaster.predict(scratch / "drifting" / "test.csv")[0])
    return {
        "F1": f1(learned["drifting"]["graph"], TRUE_GRAPH),
        "error_ratio": metrics["error_ratio"],
        "verified": metrics["verified"],
        "a statement": answer["statement"],
    }


def _write(encoder: Ensemble, path: Path, names: list[str], episodes: int, seed: int) -> None:
    rng, frames = np.random.default_rng(seed), []
    for _ in range(episodes):
        state = rng.choice(gridworld.STATES)
        for _ in range(STEPS):
            frames.append(gridworld.draw("square", state))
            state = advance(state, rng)
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["episode", *names])
        for at, record in enumerate(encoder.iter_predict(*frames, reject=False)):
            answer: Json = dict(record)
            table.writerow([at // STEPS, *answer["factors"]])
