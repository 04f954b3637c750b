"""The version that a replica serves, and how it moves on."""

import logging

from orchestrator.experts import Experts
from orchestrator.gating.routing import Gates
from orchestrator.prediction import Predictor
from orchestrator.serving.damage import DamageMonitor
from orchestrator.store.records import Snapshot
from workloads.errors import ExpertGateError, first_line

log = logging.getLogger("ray.serve")


class Live:
    """A request takes `predictor` once and keeps it, so it sees one version throughout."""

    def __init__(self, snapshot: Snapshot, gates: Gates, experts: Experts) -> None:
        self._gates, self._experts = gates, experts
        self.damage = DamageMonitor(experts.store)
        self._adopt(snapshot)
        self.problem: str | None = None
        """Why the store's latest version is not the one being served."""

    @property
    def version(self) -> int:
        return self.predictor.snapshot.version.number

    def refresh(self) -> None:
        """Move to the store's latest version, once all that is new in it has loaded."""
        served = self.predictor.snapshot
        try:
            if (latest := self._experts.store.snapshot()).version != served.version:
                for name, task in latest.tasks.items():
                    if task is not served.tasks.get(name):
                        self._experts[task]
                self._adopt(latest)
            self.problem = None
        except Exception as error:  # whatever is wrong with it, the old version still answers
            cause = error if isinstance(error, ExpertGateError) else f"{first_line(error)}."
            problem = f"The store's latest version cannot be served. {cause}"
            if problem != self.problem:
                log.error(problem)
            self.problem = problem

    def _adopt(self, snapshot: Snapshot) -> None:
        self._gates.load(snapshot.version)
        self.predictor = Predictor(snapshot, self._gates, self._experts)
