"""Worlds in which each variable follows from one to three others."""

import csv
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from workloads.base import Demo

VARIABLES = 32
NOISE = 0.1
STEPS = 5
"""Short, since a long episode can settle where some parents no longer show."""

Values = NDArray[np.float64]


def make_world(seed: int, variables: int = VARIABLES) -> Values:
    """[targets, variables] weights, zero but for each target's parents."""
    rng, weights = np.random.default_rng(seed), np.zeros((variables, variables))
    for row in weights:
        parents = rng.choice(variables, rng.integers(1, 4), replace=False)
        row[parents] = rng.choice([-1, 1], len(parents)) * rng.uniform(0.7, 1.3, len(parents))
        row *= 1.5 / np.linalg.norm(row)
    return weights


def changed(world: Values, rules: int, seed: int) -> Values:
    """With its first few rules made anew."""
    return np.concatenate([make_world(seed, len(world))[:rules], world[rules:]])


def follow(world: Values, rows: Values, rng: np.random.Generator) -> Values:
    return 1.3 * np.tanh(rows @ world.T) + rng.normal(0, NOISE, rows.shape)


def run(world: Values, episodes: int, seed: int) -> Values:
    """[episodes, STEPS + 1, variables]"""
    rng = np.random.default_rng(seed)
    rows = [rng.normal(size=(episodes, len(world)))]
    for _ in range(STEPS):
        rows.append(follow(world, rows[-1], rng))
    return np.stack(rows, 1)


def write_log(path: Path, episodes: Values) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["episode", "step", *(f"x{at}" for at in range(episodes.shape[2]))])
        table.writerows([*at, *episodes[at].round(4)] for at in np.ndindex(episodes.shape[:2]))
    return path


def write_demo(folder: Path) -> Demo:
    normal = make_world(0)
    worlds = {"normal": normal, "rewired": make_world(1), "faulty": changed(normal, 4, seed=2)}
    for name, world in worlds.items():
        write_log(folder / name / "train.csv", run(world, 800, seed=0))
        example = write_log(folder / name / "test.csv", run(world, 100, seed=1))
    return Demo({}, {name: folder / name for name in worlds}, example)
