"""Collects the answers that each row of a batch waits for."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from orchestrator.gating.routes import Candidates, Route, Scope
from orchestrator.inference.families import contesting_family, settle
from orchestrator.inference.prediction import Prediction
from orchestrator.store.records import Family, Task
from orchestrator.store.versions import Snapshot, Version
from workloads.base import Encoding, Expert, FamilyExpert, Json
from workloads.errors import ExpertGateError

MIN_RANKED_PROBABILITY = 1e-3
"""A less likely task's expert is asked for the top answers only if the others have too few."""

Results = dict[int, Prediction | Exception]
"""Some rows of a batch, each with its prediction or the reason why it has none."""

Key = tuple[Version, str | int]
"""A task's name or a family's number, which is unique only within a version of a namespace."""


class Query(NamedTuple):
    """What is asked about one input, and of which ensemble."""

    snapshot: Snapshot
    candidates: Candidates = ()
    top_k: int | None = None

    @property
    def scope(self) -> Scope:
        """The gates that compete."""
        return Scope(self.snapshot.version, self.candidates)


class PendingBatch:
    """A row is finished once its family, if it is contested, and all its experts have answered."""

    def __init__(
        self,
        encoding: Encoding,
        routes: Sequence[Route | ExpertGateError],
        queries: Sequence[Query],
    ) -> None:
        self._encoding, self._queries = encoding, queries
        self._routes = {row: each for row, each in enumerate(routes) if isinstance(each, Route)}
        self._finished: Results = {
            row: error for row, error in enumerate(routes) if not isinstance(error, Route)
        }
        self._answers: dict[int, dict[str, Json]] = defaultdict(dict)
        self._asked: list[tuple[int, str]] = []
        self.tasks: dict[Key, Task] = {}
        """The tasks whose experts are needed."""
        self.families: dict[Key, tuple[Snapshot, Family]] = {}
        """The families that must settle a route."""
        self._rows: dict[Key, list[int]] = defaultdict(list)
        self._awaited: Counter[int] = Counter()
        for row, route in self._routes.items():
            snapshot, _, top_k = queries[row]
            if family := contesting_family(snapshot, route):
                self.families[self._await(row, family.number)] = snapshot, family
            for task in dict.fromkeys([*route.contenders, *_ranked(snapshot, route, top_k)]):
                if not (family and task in family.members):
                    self.tasks[self._await(row, task)] = snapshot.task(task)

    def pairs(self, experts: Mapping[Key, Expert | Exception]) -> list[tuple[int, Expert]]:
        """Pair these experts with their rows. An expert that failed to load fails its rows."""
        pairs = []
        for key, expert in experts.items():
            for row in filter(self._routes.__contains__, self._rows[key]):
                if isinstance(expert, Exception):
                    self._fail(row, expert)
                else:
                    pairs.append((row, expert))
                    self._asked.append((row, self.tasks[key].name))
        return pairs

    def settle(self, key: Key, load: Future[FamilyExpert]) -> None:
        """Have a family answer its rows. If it failed to load, they fail."""
        routes = {row: self._routes[row] for row in self._rows[key] if row in self._routes}
        if isinstance(error := load.exception(), Exception):
            for row in routes:
                self._fail(row, error)
        elif routes:
            candidates = [query.candidates for query in self._queries]
            _, family = self.families[key]
            settled = settle(family, load.result(), self._encoding, routes, candidates)
            for row, (route, answers) in settled.items():
                self._routes[row] = route
                self._receive(row, answers)

    def select(self, answers: Sequence[Json]) -> Results:
        """Take the answers to the last `pairs`, and return the rows that are now finished."""
        for (row, task), answer in zip(self._asked, answers, strict=True):
            self._receive(row, {task: answer})
        results, self._finished, self._asked = self._finished, {}, []
        return results

    def _await(self, row: int, name: str | int) -> Key:
        """Make a row wait for one more model."""
        self._rows[key := (self._queries[row].snapshot.version, name)].append(row)
        self._awaited[row] += 1
        return key

    def _fail(self, row: int, error: Exception) -> None:
        self._finished[row] = error
        del self._routes[row]

    def _receive(self, row: int, answers: Mapping[str, Json]) -> None:
        (own := self._answers[row]).update(answers)
        self._awaited[row] -= 1
        if not self._awaited[row] and (route := self._routes.get(row)):
            confidences = {task: own[task].get("confidence", 1) for task in route.contenders}
            selection = route.select(confidences)
            self._finished[row] = Prediction(selection, own, route, self._encoding, row)


def _ranked(snapshot: Snapshot, route: Route, top_k: int | None) -> list[str]:
    """Choose the tasks whose labels could be among the top answers."""
    if not top_k or top_k == 1:
        return []
    winner, tasks, labels = route.contenders[0], [], 0
    for task in sorted(route.probabilities, key=lambda task: -route.probabilities[task]):
        is_rival = task in route.reliabilities.get(winner, ())
        if labels < top_k or is_rival or route.probabilities[task] >= MIN_RANKED_PROBABILITY:
            tasks.append(task)
            labels += len(snapshot.task(task).classes)
    return tasks
