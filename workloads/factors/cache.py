"""One environment's transitions, on disk while it is being learned."""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workloads.base import FOLDS, VALIDATION_ONLY, Advance, Data, GateData, Survey, validation_mask
from workloads.batching import batched
from workloads.errors import ExpertGateError, about
from workloads.factors.logs import Transition, check_shape, read_transitions
from workloads.factors.states import PIXEL_RESOLUTION, gate_features
from workloads.fingerprint import Fingerprint
from workloads.reading.files import LEARNED
from workloads.rows import Rows
from workloads.spelling import option

MIN_ROWS = 100
MAX_ACTIONS = 64
MAX_STATISTICS_ROWS = 2048
"""Statistics are estimated on at most this many transitions."""


class TransitionCache:
    """Reads the cache. `training` and `validation` are indices of transitions."""

    def __init__(self, folder: Path) -> None:
        index = json.loads((folder / "index.json").read_text())
        self.pairs = Rows(folder / "pairs")
        """[transitions, 2, ...]: each state, and the next."""
        self.names: list[str] = sorted(set(index["actions"]))
        self.actions = torch.tensor([self.names.index(name) for name in index["actions"]])
        self.changed = torch.tensor(index["changed"])
        """[transitions]: whether the state changed. If not, the action was blocked."""
        frequencies = (self.actions.bincount() / len(self.actions))[self.actions]
        self.propensities = (
            frequencies if None in index["propensities"] else torch.tensor(index["propensities"])
        )
        """[transitions]: the logged probability of the action, else its frequency in the log."""
        held_out = validation_mask(torch.tensor(index["folds"]))
        self.training, self.validation = (~held_out).nonzero()[:, 0], held_out.nonzero()[:, 0]

    def subsample(self, mask: Tensor) -> Tensor:
        """Return up to MAX_STATISTICS_ROWS evenly spaced pairs, of those that a mask selects."""
        rows = mask.nonzero()[:, 0]
        return self.pairs[rows[:: 1 + len(rows) // MAX_STATISTICS_ROWS]]

    def mean_and_std(self) -> tuple[Tensor, Tensor]:
        """Return the states' mean and standard deviation. An image's pixels share one deviation."""
        states = self.subsample(torch.ones_like(self.changed)).flatten(0, 1)
        variance = states.var(0)
        scale = (variance if states.dim() == 2 else variance.mean().expand_as(variance)).sqrt()
        return states.mean(0), scale.where(scale > 0, 1)


def survey(data: Data, advance: Advance) -> Survey:
    """Read every transition, and check that there are enough rows and effective actions."""
    if data.skip_unreadable:
        raise ExpertGateError(
            f"This workload skips no rows. Leave out {option('skip_unreadable')}.", "invalid_option"
        )
    changes: Counter[str] = Counter()
    rows, training, fingerprint = 0, 0, Fingerprint()
    for transition, validation_only in _transitions(data):
        changes[transition.action] += not transition.state.equal(transition.next_state)
        rows, training = rows + 1, training + (not validation_only)
        states = torch.stack([transition.state, transition.next_state]).numpy().tobytes()
        fingerprint.add(states, transition.action, transition.propensity, validation_only)
        if len(changes) > MAX_ACTIONS:
            raise ExpertGateError(f"There are over {MAX_ACTIONS} actions. Group them into fewer.")
        advance(1)
    if training < MIN_ROWS:
        raise ExpertGateError(f"There are {training} rows to train on. Give at least {MIN_ROWS}.")
    if len(+changes) < 2:
        raise ExpertGateError("Fewer than two actions ever change the state. Log more of them.")
    return Survey(rows, fingerprint=str(fingerprint))


def write_cache(data: Data, folder: Path, advance: Advance) -> GateData:
    """Write the transitions into a folder, and return the gate's training data."""
    index: dict[str, list[Any]] = {"actions": [], "propensities": [], "changed": [], "folds": []}
    features = Rows(folder / "features")
    for batch in batched(_transitions(data), 256):
        pairs = torch.stack([torch.stack([row.state, row.next_state]) for row, _ in batch])
        Rows(folder / "pairs").append(pairs)
        features.append(torch.stack(list(map(gate_features, pairs[:, 0]))))
        for row, validation_only in batch:
            index["folds"].append(
                VALIDATION_ONLY if validation_only else len(index["folds"]) % FOLDS
            )
            index["actions"].append(row.action)
            index["propensities"].append(row.propensity)
            index["changed"].append(not row.state.equal(row.next_state))
        advance(len(batch))
    (folder / "index.json").write_text(json.dumps(index))
    no_ops = set(index["actions"]) - set(compress(index["actions"], index["changed"]))
    notes = [f"The action {name!r} never changes the state." for name in sorted(no_ops)]
    folds, resolution = torch.tensor(index["folds"]), PIXEL_RESOLUTION * (pairs.dim() > 3)
    return GateData(features, torch.zeros_like(folds), folds, notes=notes, resolution=resolution)


def _transitions(data: Data) -> Iterator[tuple[Transition, bool]]:
    """Yield each transition, and whether it is in the user's validation split."""
    first = None
    for split in LEARNED:
        for transition in read_transitions(data, split):
            first = first or transition
            with about(transition.place):
                check_shape(transition.state, first.state)
            yield transition, split == "validation"
