"""One backbone pass, one scatter-gather, then each expert on its share of the batch."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from os import PathLike
from typing import Any, NamedTuple

import torch

from orchestrator.gating.arbiter import ARBITERS
from orchestrator.gating.routing import Gates
from orchestrator.store.records import Snapshot, Task
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_expert
from workloads.base import Encoding, Expert, Json, Sample, Workload
from workloads.batching import batched
from workloads.errors import ExpertGateError

LOADED_EXPERTS = 32


class Decision(NamedTuple):
    task: str
    answer: Json
    probabilities: dict[str, float]
    known: bool


class Experts:
    """A store's experts, loaded on demand. The most recently used stay in memory."""

    def __init__(self, store: Store, workload: Workload) -> None:
        self.store = store
        self.workload = workload
        self._loaded: dict[tuple[str, str], Expert] = {}

    def __getitem__(self, task: Task) -> Expert:
        key = task.name, task.expert
        expert = self._loaded.pop(key, None) or self.workload.expert(load_expert(self.store, task))
        self._loaded[key] = expert
        if len(self._loaded) > LOADED_EXPERTS:
            del self._loaded[next(iter(self._loaded))]
        return expert


class Predictor:
    """The ensemble at one version, ready to answer."""

    def __init__(self, snapshot: Snapshot, gates: Gates, experts: Experts) -> None:
        self.snapshot = snapshot
        self.workload = experts.workload
        self.gates = gates
        self._experts = experts
        self._arbiter = ARBITERS[experts.store.manifest.gates.kind](experts.store, snapshot, gates)

    def stream(
        self, sources: Iterable[Any], task: str | None = None, reject: bool = True
    ) -> Iterator[Json]:
        """A record for each input, in order. An input that cannot be read fails alone."""
        for batch in batched(self._read(sources)):
            sound = [item for _, item in batch if not isinstance(item, ExpertGateError)]
            records = iter(self.predict(sound, task, reject) if sound else [])
            for name, item in batch:
                failed = isinstance(item, ExpertGateError)
                yield {"input": name} | ({"error": str(item)} if failed else next(records))

    def predict(
        self, prepared: Sequence[Any], task: str | None = None, reject: bool = True
    ) -> list[Json]:
        """Given a task, the gates are skipped."""
        encoding = self.workload.encode(prepared)
        if task is not None:
            answers = self.consult(encoding, [[task]] * len(prepared))
            return [{"known": True, "task": task, **answer[task]} for answer in answers]
        return [self._record(decision, reject) for decision in self.decide(encoding)]

    def decide(self, encoding: Encoding) -> list[Decision]:
        features, arbiter = encoding.features, self._arbiter
        scores = self.gates.best(self.snapshot.version, features)
        answers = self.consult(encoding, list(map(arbiter.rivals, scores)))
        known: dict[int, bool] = {}
        for task, rows in _shares([[few[0].task] for few in scores]).items():
            known.update(zip(rows, arbiter.known(features[rows], task), strict=True))

        decisions = []
        for row, woken in enumerate(answers):
            confidences = {task: answer.get("confidence", 1) for task, answer in woken.items()}
            chances = arbiter.probabilities(features[row], scores[row], confidences)
            task = max(sorted(woken), key=chances.__getitem__)
            decisions.append(Decision(task, woken[task], chances, known[row]))
        return decisions

    def consult(self, encoding: Encoding, tasks: Sequence[Sequence[str]]) -> list[dict[str, Json]]:
        """Have each row of the batch answered by the experts named for it."""
        answers: list[dict[str, Json]] = [{} for _ in tasks]
        for task, rows in _shares(tasks).items():
            share = self._experts[self.snapshot.task(task)].answer(encoding, torch.tensor(rows))
            for row, answer in zip(rows, share, strict=True):
                answers[row][task] = answer
        return answers

    def _record(self, decision: Decision, reject: bool) -> Json:
        nearest = {"task": decision.task, **decision.answer}
        if decision.known or not reject:
            ranked = sorted(decision.probabilities.items(), key=lambda item: -item[1])
            return {"known": True, **nearest, "gate": {task: round(p, 4) for task, p in ranked}}
        return {"known": False, "task": None, self.workload.answer_key: None, "nearest": nearest}

    def _read(self, sources: Iterable[Any]) -> Iterator[tuple[str, Any]]:
        """Each input's name, with the input prepared or the reason why it could not be."""
        for source in sources:
            try:
                for sample in self.workload.inputs(source):
                    yield sample.name, self._prepare(sample)
            except ExpertGateError as error:
                yield (
                    str(source) if isinstance(source, str | PathLike) else type(source).__name__,
                    error,
                )

    def _prepare(self, sample: Sample) -> Any:
        try:
            return self.workload.prepare(sample.load())
        except ExpertGateError as error:
            return error


def _shares(tasks: Sequence[Sequence[str]]) -> dict[str, list[int]]:
    """From the tasks of each row to the rows of each task."""
    shares = defaultdict(list)
    for row, names in enumerate(tasks):
        for name in names:
            shares[name].append(row)
    return shares
