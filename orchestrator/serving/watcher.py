"""Follows the store, and switches a replica to each namespace's new versions."""

import logging
from collections.abc import Mapping

from orchestrator.gating.routes import Gates
from orchestrator.inference.experts import ExpertCache
from orchestrator.inference.predictor import Predictor
from orchestrator.serving.damage import DamageMonitor
from orchestrator.store.records import DEFAULT_NAMESPACE
from orchestrator.store.versions import Snapshot, Version
from workloads.errors import ExpertGateError, first_line

log = logging.getLogger("ray.serve")


class VersionWatcher:
    """Holds the version being served in each namespace. A request takes it once, and keeps it."""

    def __init__(
        self,
        gates: Gates,
        experts: ExpertCache,
        held: Mapping[str, int] = {},
        joining: Mapping[str, int] | None = None,
    ) -> None:
        """`held` namespaces stay at their versions. `joining` are those that other replicas serve.

        A replica starts where the others are, as a namespace's latest version may be damaged.
        """
        self._gates, self._experts, self._held = gates, experts, held
        self.store = experts.store
        self.damage = DamageMonitor(self.store)
        self.problems: dict[str, str] = {}
        """For a namespace whose latest or pinned version is not the one being served: why not."""
        self._failed: dict[str, Version] = {}
        if joining is None:
            self._read_log(required=not held)
            joining = {name: self._wanted(name).number for name in self.store.log.namespaces}
        self.snapshots = {
            name: self.store.in_namespace(name).snapshot(number)
            for name, number in {**joining, **held}.items()
        }
        """By namespace. It is replaced, never changed, so any thread can read it."""
        self._load_first_gates()

    def predictor(self, namespace: str = DEFAULT_NAMESPACE) -> Predictor:
        """Return the Predictor of a namespace's served version."""
        snapshot = self.snapshots.get(namespace) or self.store.in_namespace(namespace).snapshot(0)
        return Predictor(snapshot, self._gates, self._experts)

    def refresh(self, retry: bool = True) -> None:
        """Switch each namespace to its pinned or latest version, once that has loaded.

        Without `retry`, a version that has failed to load is not read again.
        """
        unread = self._read_log()
        for name in self.store.log.namespaces:
            if name not in self._held and (retry or self._failed.get(name) != self._wanted(name)):
                self._report(name, self._follow(name) or unread)

    def _wanted(self, namespace: str) -> Version:
        return self.store.log.timeline(namespace).served

    def _read_log(self, required: bool = False) -> Exception | None:
        try:
            self.store.log.catch_up()
        except Exception as error:  # the versions that have been read still answer
            if required:
                raise
            return error
        return None

    def _load_first_gates(self) -> None:
        """Raise only if no namespace can answer. One's damaged gate must not keep out the rest."""
        errors, snapshots = [], [each for each in self.snapshots.values() if each.tasks]
        for snapshot in snapshots:
            try:
                self._gates.load(snapshot.version)
            except ExpertGateError as error:
                self.damage.report(error)
                errors.append(error)
        if errors and len(errors) == len(snapshots):
            raise errors[0]

    def _follow(self, namespace: str) -> Exception | None:
        wanted, served = self._wanted(namespace), self.predictor(namespace).snapshot
        self._failed.pop(namespace, None)
        if wanted != served.version:
            try:
                latest = self.store.in_namespace(namespace).snapshot(wanted.number)
                self._load(latest, served)
            except Exception as error:  # whatever is wrong with it, the old version still answers
                self._failed[namespace] = wanted
                return error
            self.snapshots = self.snapshots | {namespace: latest}
        return None

    def _load(self, latest: Snapshot, served: Snapshot) -> None:
        for task in latest.changed_since(served):
            self._experts[task]
        for number, family in latest.families.items():
            if family != served.families.get(number):
                self._experts.family(latest, family).result()
        self._gates.load(latest.version)

    def _report(self, namespace: str, error: Exception | None) -> None:
        if error is None:
            if namespace in self.problems:
                self.problems = {k: v for k, v in self.problems.items() if k != namespace}
            return
        timeline = self.store.log.timeline(namespace)
        cause = error if isinstance(error, ExpertGateError) else f"{first_line(error)}."
        which = "latest" if timeline.pinned is None else "pinned"
        problem = f"{timeline.served.owner} cannot be served at its {which} version. {cause}"
        if problem != self.problems.get(namespace):
            log.error(problem)
            self.problems = self.problems | {namespace: problem}
