"""Compares a new task's gate with the old ones, as they appear in the store."""

import logging
from collections.abc import Iterable

from orchestrator.gating.kinds.base import GateKind, OldGate, Shares
from orchestrator.store.records import Task
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_weights
from orchestrator.store.versions import Snapshot
from workloads.base import GateData, Weights

log = logging.getLogger(__name__)

NOTABLE_SHARE = 0.05
"""A smaller estimate of forgetting is not recorded."""


class Overlaps:
    """How far a new gate overlaps each old one. Each pair is compared once."""

    def __init__(self, store: Store, kind: GateKind, gate: Weights, data: GateData) -> None:
        self._store, self._kind, self._gate, self._data = store, kind, gate, data
        self._compared: dict[tuple[str, str], Shares] = {}
        """By each task's name and gate file."""

    def compare(self, tasks: Iterable[Task]) -> dict[str, float]:
        """Compare with those of the tasks that are new here, and return their notable losses."""
        new = [task for task in tasks if (task.name, task.gate) not in self._compared]
        if not new:
            return {}
        old = {
            task.name: OldGate(load_weights(self._store, task.gate), task.details.get("samples"))
            for task in new
        }
        shares = self._kind.estimate_overlap(old, self._gate, self._data)
        log.info("Overlap with the old tasks: %s", shares)
        self._compared |= {(t.name, t.gate): shares.get(t.name, Shares(0)) for t in new}
        return _notable_losses(shares)

    def takes_from(self, old: Snapshot) -> dict[str, float]:
        """Return the notable losses of this version's tasks."""
        return _notable_losses(self._of(old))

    def confusion(self, old: Snapshot) -> dict[str, float]:
        """Return how much routing confuses each task with the new one, in the worse direction."""
        return {task: max(shares) for task, shares in self._of(old).items()}

    def _of(self, old: Snapshot) -> dict[str, Shares]:
        return {
            name: shares
            for (name, file), shares in self._compared.items()
            if name in old.tasks and old.tasks.gate(name) == file
        }


def _notable_losses(shares: dict[str, Shares]) -> dict[str, float]:
    return {task: round(lost, 2) for task, (lost, _) in shares.items() if lost >= NOTABLE_SHARE}
