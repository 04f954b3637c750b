"""Synthetic dynamical systems, in which each variable depends on one to three others."""

import csv
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from workloads.base import Demo

VARIABLES = 32
NOISE = 0.1
STEPS = 5
"""Episodes are short, since a long one can converge to a state that hides some dependencies."""

Values = NDArray[np.float64]


def make_system(seed: int, variables: int = VARIABLES) -> Values:
    """Return random [targets, variables] weights, nonzero only at each target's parents."""
    rng, weights = np.random.default_rng(seed), np.zeros((variables, variables))
    for row in weights:
        parents = rng.choice(variables, rng.integers(1, 4), replace=False)
        row[parents] = rng.choice([-1, 1], len(parents)) * rng.uniform(0.7, 1.3, len(parents))
        row *= 1.5 / np.linalg.norm(row)
    return weights


def perturb(system: Values, rules: int, seed: int) -> Values:
    """Copy a system, with new random weights for its first `rules` variables."""
    return np.concatenate([make_system(seed, len(system))[:rules], system[rules:]])


def advance(system: Values, rows: Values, rng: np.random.Generator) -> Values:
    """Advance [episodes, variables] values by one noisy step."""
    after: Values = 1.3 * np.tanh(rows @ system.T) + rng.normal(0, NOISE, rows.shape)
    return after


def simulate(system: Values, episodes: int, seed: int) -> Values:
    """Simulate episodes from random starts. Return [episodes, STEPS + 1, variables] values."""
    rng = np.random.default_rng(seed)
    rows = [rng.normal(size=(episodes, len(system)))]
    for _ in range(STEPS):
        rows.append(advance(system, rows[-1], rng))
    return np.stack(rows, 1)


def write_log(path: Path, episodes: Values) -> Path:
    """Write [episodes, steps, variables] values as CSV, and return the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["episode", "step", *(f"x{at}" for at in range(episodes.shape[2]))])
        table.writerows([*at, *episodes[at].round(4)] for at in np.ndindex(episodes.shape[:2]))
    return path


def write_demo(folder: Path) -> Demo:
    """Write logs of three systems. `faulty` differs from `normal` in only four rules."""
    normal = make_system(0)
    systems = {"normal": normal, "rewired": make_system(1), "faulty": perturb(normal, 4, seed=2)}
    for name, system in systems.items():
        write_log(folder / name / "train.csv", simulate(system, 800, seed=0))
        write_log(folder / name / "test.csv", episodes := simulate(system, 100, seed=1))
    example = write_log(folder / "query.csv", episodes[-1:])  # a request holds one episode
    return Demo({}, {name: folder / name for name in systems}, example)
