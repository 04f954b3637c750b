"""One backbone pass, one scatter-gather, then each expert on its share of the batch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from os import PathLike
from typing import Any

from orchestrator.experts import Experts
from orchestrator.gating.arbiter import ARBITERS
from orchestrator.gating.routing import Candidates, Gates
from orchestrator.hearing import Decision, Hearing
from orchestrator.store.records import Snapshot
from workloads.base import Data, Encoding, Expert, Json, Sample, Workload
from workloads.batching import batched
from workloads.errors import ExpertGateError


class Predictor:
    """The ensemble at one version, ready to answer."""

    def __init__(self, snapshot: Snapshot, gates: Gates, experts: Experts) -> None:
        self.snapshot = snapshot
        self.workload = experts.workload
        self.gates = gates
        self._experts = experts
        self._arbiter = ARBITERS[experts.store.manifest.gates.kind](experts.store, snapshot, gates)

    def stream(
        self, samples: Iterable[Sample], among: Candidates = (), reject: bool = True
    ) -> Iterator[Json]:
        """A record for each input, in order. An input that cannot be read fails alone."""
        prepared = ((sample.name, self._prepare(sample)) for sample in samples)
        for batch in batched(prepared, self.workload.window):
            sound = [item for _, item in batch if not isinstance(item, ExpertGateError)]
            records = iter(self.predict(sound, among, reject) if sound else [])
            for name, item in batch:
                failed = isinstance(item, ExpertGateError)
                yield {"input": name} | ({"error": str(item)} if failed else next(records))

    def predict(
        self, prepared: Sequence[Any], among: Candidates = (), reject: bool = True
    ) -> list[Json]:
        decisions = self.decide(self.workload.encode(prepared), among)
        return [self.record(decision, reject) for decision in decisions]

    def decide(self, encoding: Encoding, among: Candidates = ()) -> list[Decision]:
        """A decision for each row, or an error if any row needs a file that cannot be read."""
        hearing = self.route(encoding, [among] * len(encoding.features))
        outcomes: dict[int, Decision | ExpertGateError] = dict(hearing.failures)
        for woken in hearing.shares:
            outcomes |= hearing.hear(woken, self.expert(woken))
        decisions = []
        for row in sorted(outcomes):
            if isinstance(outcome := outcomes[row], ExpertGateError):
                raise outcome
            decisions.append(outcome)
        return decisions

    def route(self, encoding: Encoding, among: Sequence[Candidates]) -> Hearing:
        """Ask the gates about each row, given the tasks that compete for it."""
        return Hearing(encoding, among, self._arbiter)

    def expert(self, task: str) -> Expert:
        return self._experts[self.snapshot.task(task)]

    def record(self, decision: Decision | None, reject: bool = True) -> Json:
        """What a user is told. An ensemble of no tasks comes to no decision."""
        unknown = {"known": False, "task": None, self.workload.answer_key: None, "nearest": None}
        if decision is None:
            return unknown
        if error := decision.answer.get("error"):
            return {"error": f"The task {decision.task!r} cannot answer. {error}"}
        nearest = decision.as_told()
        if reject and not decision.known:
            return unknown | {"nearest": nearest}
        ranked = sorted(decision.probabilities.items(), key=lambda item: -item[1])
        gate = {task: round(chance, 4) for task, chance in ranked}
        return {"known": True, **nearest, "gate": gate}

    def _prepare(self, sample: Sample) -> Any:
        try:
            return self.workload.prepare(sample.load())
        except ExpertGateError as error:
            return error


def read_inputs(
    workload: type[Workload], sources: Iterable[Any], local: Callable[[Any], Data]
) -> Iterator[Sample]:
    """A source that cannot be read counts as one input, which fails."""
    for source in sources:
        try:
            yield from workload.inputs(local(source))
        except ExpertGateError as error:
            name = str(source) if isinstance(source, str | PathLike) else type(source).__name__
            yield Sample.failing(name, error)
