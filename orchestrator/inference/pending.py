"""Collects the answers that each row of a batch waits for."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from orchestrator.gating.routes import Candidates, Route
from orchestrator.inference.families import contested_rows, settle
from orchestrator.inference.prediction import Prediction
from orchestrator.store.records import Family, Snapshot
from workloads.base import Encoding, Expert, FamilyExpert, Json
from workloads.errors import ExpertGateError

MIN_RANKED_PROBABILITY = 1e-3
"""A less likely task's expert is asked for the top answers only if the others have too few."""

Results = dict[int, Prediction | Exception]
"""Some rows of a batch, each with its prediction or the reason why it has none."""


class Query(NamedTuple):
    """What is asked about one input."""

    candidates: Candidates = ()
    top_k: int | None = None


class PendingBatch:
    """A row is finished once its family, if it is contested, and all its experts have answered."""

    def __init__(
        self,
        snapshot: Snapshot,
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
        self.contested = contested_rows(snapshot, self._routes)
        """The rows that need each family."""
        self.tasks: dict[str, list[int]] = defaultdict(list)
        """The rows that need each task's expert."""
        self._awaited: dict[int, int] = {}
        family_of = {row: family for family, rows in self.contested.items() for row in rows}
        for row, route in self._routes.items():
            tasks = dict.fromkeys(
                [*route.contenders, *_ranked(snapshot, route, queries[row].top_k)]
            )
            members = family_of[row].members if row in family_of else ()
            for task in (experts := [task for task in tasks if task not in members]):
                self.tasks[task].append(row)
            self._awaited[row] = len(experts) + bool(members)

    def pairs(self, experts: Mapping[str, Expert | Exception]) -> list[tuple[int, Expert]]:
        """Pair these experts with their rows. An expert that failed to load fails its rows."""
        pairs = []
        for task, expert in experts.items():
            for row in filter(self._routes.__contains__, self.tasks[task]):
                if isinstance(expert, Exception):
                    self._fail(row, expert)
                else:
                    pairs.append((row, expert))
                    self._asked.append((row, task))
        return pairs

    def settle(self, family: Family, load: Future[FamilyExpert]) -> None:
        """Have a family answer its rows. If it failed to load, they fail."""
        routes = {row: self._routes[row] for row in self.contested[family] if row in self._routes}
        if isinstance(error := load.exception(), Exception):
            for row in routes:
                self._fail(row, error)
        elif routes:
            candidates = [query.candidates for query in self._queries]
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

    def _fail(self, row: int, error: Exception) -> None:
        self._finished[row] = error
        del self._routes[row]

    def _receive(self, row: int, answers: Mapping[str, Json]) -> None:
        (own := self._answers[row]).update(answers)
        self._awaited[row] -= 1
        if not self._awaited[row] and (route := self._routes.get(row)):
            confidences = {task: own[task].get("confidence", 1) for task in route.contenders}
            self._finished[row] = Prediction(
                route.select(confidences), own, route.known, route.novelty, self._encoding
            )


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
