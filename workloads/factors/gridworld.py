"""Synthetic grid worlds, in which a sprite moves and changes its brightness."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray

from workloads.base import Demo
from workloads.pictures import encode_png, to_base64, to_uint8

WORLDS = ("square", "inverted", "ring")
SIDE, SPRITE = 11, 4
LEVELS = np.array([8, 8, 5])
"""The number of values of each of FACTORS."""
FACTORS = ("x", "y", "brightness")
ACTIONS = {
    "up": (0, -1, 0),
    "down": (0, 1, 0),
    "left": (-1, 0, 0),
    "right": (1, 0, 0),
    "fall": (0, 1, 0),
    "brighter": (0, 0, 1),
    "darker": (0, 0, -1),
}
"""Each action's change to FACTORS. `fall` duplicates `down` on purpose."""
STATES: NDArray[np.int64] = np.array(list(np.ndindex(*LEVELS)), np.int64)

State = NDArray[np.int64]


@cache
def _draw(world: str, x: int, y: int, level: int) -> bytes:
    canvas = torch.zeros(SIDE, SIDE, 3)
    canvas[y : y + SPRITE, x : x + SPRITE] = 0.4 + 0.15 * level
    if world == "ring":
        canvas[y + 1 : y + SPRITE - 1, x + 1 : x + SPRITE - 1] = 0
    return encode_png(to_uint8(1 - canvas if world == "inverted" else canvas))


def draw(world: str, state: State) -> bytes:
    """Render a state (x, y, brightness) as a PNG."""
    return _draw(world, *state.tolist())


def act(state: State, action: str) -> State:
    """Return the state after an action. At a boundary, the action is blocked."""
    moved: State = (state + ACTIONS[action]).clip(0, LEVELS - 1)
    return moved


def write_log(path: Path, world: str, rows: int, seed: int, states: State = STATES) -> Path:
    """Write a Parquet log of random transitions that start and end within `states`."""
    rng, allowed = np.random.default_rng(seed), set(map(tuple, states))
    log: list[dict[str, Any]] = []
    while len(log) < rows:
        state, action = rng.choice(states), str(rng.choice(list(ACTIONS)))
        if tuple(after := act(state, action)) in allowed:
            row = {"state": draw(world, state), "action": action, "next_state": draw(world, after)}
            log.append(row | {f"factor_{name}": state[at] for at, name in enumerate(FACTORS)})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(log), path)
    return path


def write_demo(folder: Path) -> Demo:
    """Write a training log and a test log for each world, and an example query."""
    for world in WORLDS:
        write_log(folder / world / "train.parquet", world, 10_000, seed=0)
        write_log(folder / world / "test.parquet", world, 1000, seed=1)
    start, end = (to_base64(draw("ring", np.array(state))) for state in [(1, 1, 2), (4, 0, 3)])
    query = {"state": start, "actions": ["right", "right", "down"], "next_state": end}
    (example := folder / "ring" / "query.json").write_text(json.dumps(query))
    return Demo({}, {world: folder / world for world in WORLDS}, example)
