"""Compares a learned dependency graph with the true one."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from workloads.thoughts.synthetic import Values

Graph = Mapping[str, Sequence[str]]
"""Each variable's parents."""


def true_graph(system: Values) -> Graph:
    return {f"x{at}": [f"x{p}" for p in np.flatnonzero(row)] for at, row in enumerate(system)}


def f1(found: Graph, true: Graph) -> float:
    """Return the F1 score of the graph's edges."""
    found_edges, true_edges = (
        {(name, p) for name, parents in g.items() for p in parents} for g in (found, true)
    )
    return 2 * len(found_edges & true_edges) / (len(found_edges) + len(true_edges))


def pairs_of(episodes: Values) -> Tensor:
    """[samples, 2, variables]: each row, and the next."""
    return torch.tensor(episodes).float().unfold(1, 2, 1).mT.flatten(0, 1)
