"""One backbone pass, one scatter-gather, then each expert on its share of the batch."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from orchestrator.gating.routing import Gates, Score, gate_probabilities
from orchestrator.store.records import Snapshot, Task
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_expert
from workloads.base import Encoding, Expert, Json, Sample, Workload
from workloads.batching import batched
from workloads.errors import ExpertGateError

LOADED_EXPERTS = 32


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
        self._gates = gates
        self._experts = experts
        self._temperature = experts.store.manifest.gates.temperature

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
            answers = self.consult(encoding, [task] * len(prepared))
            return [{"known": True, "task": task, **answer} for answer in answers]
        routes = self.route(encoding)
        answers = self.consult(encoding, [scores[0].task for scores in routes])
        return [self._record(*pair, reject) for pair in zip(routes, answers, strict=True)]

    def route(self, encoding: Encoding) -> list[list[Score]]:
        return self._gates.best(self.snapshot.version, encoding.features)

    def consult(self, encoding: Encoding, tasks: Sequence[str]) -> list[Json]:
        """Have each row of the batch answered by the expert named for it."""
        shares: dict[str, list[int]] = defaultdict(list)
        for row, task in enumerate(tasks):
            shares[task].append(row)
        answers: dict[int, Json] = {}
        for task, rows in shares.items():
            share = self._experts[self.snapshot.task(task)].answer(encoding, torch.tensor(rows))
            answers.update(zip(rows, share, strict=True))
        return [answers[row] for row in range(len(tasks))]

    def _record(self, scores: list[Score], answer: Json, reject: bool) -> Json:
        probabilities = gate_probabilities(scores, self._temperature)
        gate = {task: round(p, 4) for task, p in probabilities.items()}
        nearest = {"task": scores[0].task, **answer}
        if scores[0].recognised or not reject:
            return {"known": True, **nearest, "gate": gate}
        return {"known": False, "task": None, self.workload.answer_key: None, "nearest": nearest}

    def _read(self, sources: Iterable[Any]) -> Iterator[tuple[str, Any]]:
        """Each input's name, with the input prepared or the reason why it could not be."""
        for source in sources:
            try:
                for sample in self.workload.inputs(source):
                    yield sample.name, self._prepare(sample)
            except ExpertGateError as error:
                yield str(source), error

    def _prepare(self, sample: Sample) -> Any:
        try:
            return self.workload.prepare(sample.load())
        except ExpertGateError as error:
            return error
