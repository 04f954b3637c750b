"""Compares who depends on whom."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from workloads.thoughts.worlds import Values

Graph = Mapping[str, Sequence[str]]
"""Each variable's parents."""


def true_graph(world: Values) -> Graph:
    return {f"x{at}": [f"x{p}" for p in np.flatnonzero(row)] for at, row in enumerate(world)}


def f1(found: Graph, true: Graph) -> float:
    ours, theirs = ({(name, p) for name, own in g.items() for p in own} for g in (found, true))
    return 2 * len(ours & theirs) / (len(ours) + len(theirs))


def pairs_of(episodes: Values) -> Tensor:
    """[samples, 2, variables]: each row, and the next."""
    return torch.tensor(episodes).float().unfold(1, 2, 1).mT.flatten(0, 1)
