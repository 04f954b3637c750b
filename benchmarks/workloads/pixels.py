"""Rules learned on the factors that another ensemble reads from pixels."""

import csv
from pathlib import Path

import numpy as np

from benchmarks.tables import Row
from benchmarks.workloads.graphs import f1
from benchmarks.workloads.running import learn_each
from orchestrator import Ensemble
from orchestrator.progress import Progress
from workloads.factors import worlds

TRUE_GRAPH = {"x": ["y"], "y": ["x", "brightness"], "brightness": ["x"]}
STEPS = 5
SLIP = 0.1


def follow(state: worlds.State, rng: np.random.Generator) -> worlds.State:
    """The square moves by itself, and now and then slips by one."""
    x, y, brightness = state
    after = np.array([y, 7 - x + 2 * (brightness - 2), round(x * 4 / 7)])
    slip = rng.choice([-1, 0, 1], 3, p=[SLIP / 2, 1 - SLIP, SLIP / 2])
    moved: worlds.State = (after + slip).clip(0, worlds.LEVELS - 1)
    return moved


def from_pixels(scratch: Path, progress: Progress) -> Row:
    log = worlds.write_log(scratch / "square.parquet", "square", 10_000, seed=0)
    eyes, learned = learn_each(scratch / "factors", "factors", {"square": log}, progress)
    raised_by = learned["square"]["factors"]
    names = [worlds.FACTORS[np.flatnonzero(worlds.ACTIONS[action])[0]] for action in raised_by]

    for seed, (split, episodes) in enumerate({"train": 400, "test": 100}.items()):
        _write(eyes, scratch / "drifting" / f"{split}.csv", names, episodes, seed)
    tasks = {"drifting": scratch / "drifting"}
    mind, learned = learn_each(scratch / "thoughts", "thoughts", tasks, progress)
    metrics = mind.evaluate(tasks)
    return {
        "F1": f1(learned["drifting"]["graph"], TRUE_GRAPH),
        "error_ratio": metrics["error_ratio"],
        "verified": metrics["verified"],
        "a statement": mind.predict(scratch / "drifting" / "test.csv")[0]["statement"],
    }


def _write(eyes: Ensemble, path: Path, names: list[str], episodes: int, seed: int) -> None:
    rng, frames = np.random.default_rng(seed), []
    for _ in range(episodes):
        state = rng.choice(worlds.STATES)
        for _ in range(STEPS):
            frames.append(worlds.draw("square", state))
            state = follow(state, rng)
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["episode", *names])
        for at, answer in enumerate(eyes.iter_predict(*frames, reject=False)):
            table.writerow([at // STEPS, *answer["factors"]])
