"""Compares a new task's gate with the old ones, as they appear in the store."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

from orchestrator.gating.kinds.base import GateKind, OldGate
from orchestrator.store.records import Snapshot, Task
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_weights
from workloads.base import GateData, Weights

log = logging.getLogger(__name__)

NOTABLE_SHARE = 0.05
"""A smaller estimate of forgetting is not recorded."""


class _Shares(NamedTuple):
    forgetting: float
    """The share of an old task's inputs that the new gate is estimated to take."""
    confusion: float
    """The probability that routing gives the old task, on the new one's inputs."""


class Overlaps:
    """How far a new gate overlaps each old one. Each pair is compared once."""

    def __init__(self, store: Store, kind: GateKind, gate: Weights, data: GateData) -> None:
        self._store, self._kind, self._gate, self._data = store, kind, gate, data
        self._by_file: dict[str, _Shares] = {}

    def compare(self, tasks: Iterable[Task], with_confusion: bool) -> dict[str, float]:
        """Compare with those of the tasks that are new here, and return their notable losses."""
        new = [task for task in tasks if task.gate not in self._by_file]
        if not new:
            return {}
        old = {
            task.name: OldGate(load_weights(self._store, task.gate), task.details.get("samples"))
            for task in new
        }
        lost = self._kind.estimate_forgetting(old, self._gate, self._data)
        confused = (
            self._kind.estimate_confusion(old, self._gate, self._data) if with_confusion else {}
        )
        log.info("Estimated forgetting: %s. Confusion: %s", lost, confused)
        for task in new:
            self._by_file[task.gate] = _Shares(lost.get(task.name, 0), confused.get(task.name, 0))
        return _notable(lost)

    def takes_from(self, old: Snapshot) -> dict[str, float]:
        """Return the notable losses of this version's tasks."""
        return _notable({task: shares.forgetting for task, shares in self._of(old).items()})

    def confusion(self, old: Snapshot) -> dict[str, float]:
        """Return how much routing confuses each task with the new one, in the worse direction."""
        return {task: max(shares) for task, shares in self._of(old).items()}

    def _of(self, old: Snapshot) -> dict[str, _Shares]:
        compared = self._by_file
        return {name: compared[t.gate] for name, t in old.tasks.items() if t.gate in compared}


def _notable(shares: dict[str, float]) -> dict[str, float]:
    return {task: round(share, 2) for task, share in shares.items() if share >= NOTABLE_SHARE}
