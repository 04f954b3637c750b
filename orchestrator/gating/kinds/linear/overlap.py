"""Routes samples between a new linear gate and the old ones near it, before it is committed.

The new gate is cross-validated, so that it is never judged on samples that it was fitted to.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from orchestrator.gating.kinds.base import GateKind
from orchestrator.gating.kinds.linear.reranker import (
    pooled_discriminant,
    rerank_logits,
    select_neighbours,
)
from workloads.base import VALIDATION_ONLY, GateData, Weights
from workloads.class_statistics import ClassStatistics
from workloads.discriminant import Discriminant

MAX_ERROR_RATIO = 2.0
"""An old task is skipped if the new gate's error on its class means is this many times its own."""
ENOUGH_SAMPLES = 400
"""No more folds are held out once they have had this many samples."""
MAX_SAMPLES_PER_FOLD = 1024


class Fold(NamedTuple):
    """One cross-validation fold of the new task."""

    gate: Weights
    """The new gate, fitted without this fold."""
    discriminant: Discriminant
    """Pooled around that gate, as the reranker would pool it."""
    means: Tensor
    """[classes, width]: that gate's class means, with NaN for a class that it lacks."""
    classes: Tensor
    """[held-out samples] class indices."""
    features: Tensor
    """[held-out samples, width]"""


class Overlap:
    """A new gate and the old gates that are near it."""

    def __init__(
        self,
        kind: GateKind,
        solve: Callable[[Tensor], Weights],
        old: Mapping[str, Weights],
        new: Weights,
        data: GateData,
    ) -> None:
        """`solve` fits a gate to the samples of `data` that a mask selects."""
        self.kind, self.new, self._solve, self._data = kind, new, solve, data
        self.old = {
            task: gate
            for task, gate in old.items()
            if kind.score(new, gate["means"]).min() < MAX_ERROR_RATIO * gate["usual_error"]
        }
        self.folds = list(self._hold_out())

    def route(self, features: Tensor, fold: Fold, rivals: Sequence[Weights]) -> Tensor:
        """Return the [batch, 1 + rivals] probabilities of the new task and of each rival."""
        gates = [fold.gate, *rivals]
        errors = torch.stack([self.kind.score(gate, features) for gate in gates], 1)
        prototypes = [fold.discriminant.prototypes(ClassStatistics.load(gate)) for gate in gates]
        logits = rerank_logits(fold.discriminant, features, prototypes, errors)
        is_close = errors <= errors.amin(1, keepdim=True) * (1 + self.kind.settings.rerank_margin)
        return logits.where(is_close, -torch.inf).softmax(1)

    def confusion(self) -> dict[str, float]:
        """Return the mean probability of each near task, on the new task's held-out samples."""
        rivals = list(self.old.values())
        routed = [self.route(fold.features, fold, rivals) for fold in self.folds]
        shares = torch.cat(routed).mean(0)[1:].tolist() if routed else [0.0] * len(rivals)
        return dict(zip(self.old, shares, strict=True))

    def _hold_out(self) -> Iterator[Fold]:
        """Yield enough of the folds for an estimate, or none if no old gate is near."""
        data, samples = self._data, 0
        trainable = data.folds != VALIDATION_ONLY
        groups = data.counts(trainable).nonzero()[:, 0]
        for number in data.folds.unique() if self.old else ():
            kept = trainable & (data.folds != number)
            gate = self.kind.load(self._solve(kept))
            gate |= {name: self.new[name] for name in ("scale", "usual_error")}
            means = torch.full_like(self.new["means"], torch.nan)
            is_present = data.counts(kept) > 0
            means[is_present[groups]] = gate["means"]
            held_out = (data.folds == number) & is_present[data.groups]
            if not held_out.any():
                continue
            rows = held_out.nonzero()[:, 0]
            rows = rows[:: 1 + len(rows) // MAX_SAMPLES_PER_FOLD]
            classes = torch.searchsorted(groups, data.groups[rows])
            yield Fold(gate, self._discriminant(gate), means, classes, data.features[rows])
            if (samples := samples + len(rows)) >= ENOUGH_SAMPLES:
                return

    def _discriminant(self, new: Weights) -> Discriminant:
        gates = {"": new, **self.old}
        errors = {name: float(self.kind.score(g, new["means"]).sum()) for name, g in gates.items()}
        pool = select_neighbours(new, dict(sorted(errors.items(), key=lambda item: item[1])))
        return pooled_discriminant([gates[name] for name in pool], self.kind.settings)
