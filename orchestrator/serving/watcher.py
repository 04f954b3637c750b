"""Follows the store, and switches a replica to each new version."""

import logging

from orchestrator.gating.routes import Gates
from orchestrator.inference.experts import ExpertCache
from orchestrator.inference.predictor import Predictor
from orchestrator.serving.damage import DamageMonitor
from orchestrator.store.records import Snapshot
from workloads.errors import ExpertGateError, first_line

log = logging.getLogger("ray.serve")


class VersionWatcher:
    """Holds the Predictor of the version being served. A request takes it once, and keeps it."""

    def __init__(self, snapshot: Snapshot, gates: Gates, experts: ExpertCache) -> None:
        self._gates, self._experts = gates, experts
        self.damage = DamageMonitor(experts.store)
        self._switch_to(snapshot)
        self.problem: str | None = None
        """Why the store's latest or pinned version is not the one being served."""

    @property
    def version(self) -> int:
        """The number of the version being served."""
        return self.predictor.snapshot.version.number

    @property
    def pinned(self) -> int | None:
        """The version at which the store holds its servers."""
        return self._experts.store.log.pinned

    def refresh(self) -> None:
        """Switch to the pinned or latest version, once its new gates and experts have loaded."""
        served = self.predictor.snapshot
        try:
            if (latest := self._experts.store.served()).version != served.version:
                for name, task in latest.tasks.items():
                    if task is not served.tasks.get(name):
                        self._experts[task]
                for number, family in latest.families.items():
                    if family != served.families.get(number):
                        self._experts.family(latest, family).result()
                self._switch_to(latest)
            self.problem = None
        except Exception as error:  # whatever is wrong with it, the old version still answers
            cause = error if isinstance(error, ExpertGateError) else f"{first_line(error)}."
            which = "latest" if self.pinned is None else "pinned"
            problem = f"The store's {which} version cannot be served. {cause}"
            if problem != self.problem:
                log.error(problem)
            self.problem = problem

    def _switch_to(self, snapshot: Snapshot) -> None:
        self._gates.load(snapshot.version)
        self.predictor = Predictor(snapshot, self._gates, self._experts)
