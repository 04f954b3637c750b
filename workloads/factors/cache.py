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

MIN_ROWS = 100
MAX_ACTIONS = 64
MEASURED_ROWS = 2048


class Experience:
    def __init__(self, folder: Path) -> None:
        index = json.loads((folder / "index.json").read_text())
        self.pairs = Rows(folder / "pairs")
        """[transitions, 2, ...]: each state, and the next."""
        self.names: list[str] = sorted(set(index["actions"]))
        self.actions = torch.tensor([self.names.index(name) for name in index["actions"]])
        self.moved = torch.tensor(index["moved"])
        usual = (self.actions.bincount() / len(self.actions))[self.actions]
        self.chances = usual if None in index["chances"] else torch.tensor(index["chances"])
        held_out = validation_mask(torch.tensor(index["folds"]))
        self.training, self.validation = (~held_out).nonzero()[:, 0], held_out.nonzero()[:, 0]

    def some(self, mask: Tensor) -> Tensor:
        """A bounded number of the pairs that a mask selects, from all over the log."""
        rows = mask.nonzero()[:, 0]
        return self.pairs[rows[:: 1 + len(rows) // MEASURED_ROWS]]

    def standardiser(self) -> tuple[Tensor, Tensor]:
        """The mean, and a scale: one for a whole picture, or one for each number of a vector."""
        states = self.some(torch.ones_like(self.moved)).flatten(0, 1)
        variance = states.var(0)
        scale = (variance if states.dim() == 2 else variance.mean().expand_as(variance)).sqrt()
        return states.mean(0), scale.where(scale > 0, 1)


def survey(data: Data, advance: Advance) -> Survey:
    if data.skip_unreadable:
        raise ExpertGateError("This workload skips no rows. Leave out --skip-unreadable.")
    moves: Counter[str] = Counter()
    rows, training, fingerprint = 0, 0, Fingerprint()
    for transition, set_aside in _transitions(data):
        moves[transition.action] += not transition.state.equal(transition.next_state)
        rows, training = rows + 1, training + (not set_aside)
        states = torch.stack([transition.state, transition.next_state]).numpy().tobytes()
        fingerprint.add(states, transition.action, transition.chance, set_aside)
        if len(moves) > MAX_ACTIONS:
            raise ExpertGateError(f"There are over {MAX_ACTIONS} actions. Group them into fewer.")
        advance(1)
    if training < MIN_ROWS:
        raise ExpertGateError(f"There are {training} rows to train on. Give at least {MIN_ROWS}.")
    if len(+moves) < 2:
        raise ExpertGateError("Fewer than two actions ever change the state. Log more of them.")
    return Survey(rows, fingerprint=str(fingerprint))


def write_cache(data: Data, folder: Path, advance: Advance) -> GateData:
    index: dict[str, list[Any]] = {"actions": [], "chances": [], "moved": [], "folds": []}
    features = Rows(folder / "features")
    for batch in batched(_transitions(data), 256):
        pairs = torch.stack([torch.stack([row.state, row.next_state]) for row, _ in batch])
        Rows(folder / "pairs").append(pairs)
        features.append(torch.stack(list(map(gate_features, pairs[:, 0]))))
        for row, set_aside in batch:
            index["folds"].append(VALIDATION_ONLY if set_aside else len(index["folds"]) % FOLDS)
            index["actions"].append(row.action)
            index["chances"].append(row.chance)
            index["moved"].append(not row.state.equal(row.next_state))
        advance(len(batch))
    (folder / "index.json").write_text(json.dumps(index))
    idle = set(index["actions"]) - set(compress(index["actions"], index["moved"]))
    notes = [f"The action {name!r} never changes the state." for name in sorted(idle)]
    folds, resolution = torch.tensor(index["folds"]), PIXEL_RESOLUTION * (pairs.dim() > 3)
    return GateData(features, torch.zeros_like(folds), folds, notes=notes, resolution=resolution)


def _transitions(data: Data) -> Iterator[tuple[Transition, bool]]:
    """Each, and whether the user set it aside for validation."""
    first = None
    for split in LEARNED:
        for transition in read_transitions(data, split):
            first = first or transition
            with about(transition.place):
                check_shape(transition.state, first.state)
            yield transition, split == "validation"
