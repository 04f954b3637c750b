"""Answers single inputs in batches, with no batch waiting for an expert to load."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from typing import Any, NamedTuple, TypeVar

from orchestrator.experts import Experts
from orchestrator.gating.routing import Candidates
from orchestrator.hearing import Decision, Hearing
from orchestrator.prediction import Predictor
from orchestrator.serving.decoders import Decoders
from orchestrator.serving.metrics import Tally
from workloads.base import Expert
from workloads.batching import BATCH_SIZE
from workloads.errors import ExpertGateError

T = TypeVar("T")

LOADERS = 4
"""Experts that may be on their way in at once, and so in memory beyond the cache's bound."""


class _Job(NamedTuple):
    predictor: Predictor
    prepared: Any
    among: Candidates
    decision: "asyncio.Future[Decision]"


class Engine:
    """Each lane runs one batch at a time. Other threads decode inputs and load experts."""

    def __init__(self, experts: Experts, tally: Tally, cores: int, lanes: int = 1) -> None:
        self._experts, self._tally, self._lanes = experts, tally, lanes
        self._waiting: asyncio.Queue[_Job] = asyncio.Queue()
        self.prepare = Decoders(experts.workload, tally, cores).prepare
        self._model = ThreadPoolExecutor(lanes, "model")
        self._loaders = ThreadPoolExecutor(LOADERS, "loader")
        self._loading = asyncio.Semaphore(LOADERS)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        lanes = [asyncio.create_task(self._batch()) for _ in range(self._lanes)]
        try:
            yield
        finally:
            for lane in lanes:
                lane.cancel()

    async def decide(self, predictor: Predictor, prepared: Any, among: Candidates) -> Decision:
        job = _Job(predictor, prepared, among, asyncio.get_running_loop().create_future())
        self._waiting.put_nowait(job)
        return await job.decision

    async def _batch(self) -> None:
        """A batch is whatever came in during the last one, so a lone input never waits."""
        async with asyncio.TaskGroup() as latecomers:
            while True:
                jobs = [await self._waiting.get()]
                while len(jobs) < BATCH_SIZE and not self._waiting.empty():
                    jobs.append(self._waiting.get_nowait())
                by_version = defaultdict(list)
                for job in jobs:
                    if not job.decision.done():  # its caller may have given up
                        by_version[job.predictor].append(job)
                for batch in by_version.values():
                    with _failing(batch):
                        await self._run(batch, latecomers)

    async def _run(self, jobs: Sequence[_Job], latecomers: asyncio.TaskGroup) -> None:
        hearing, absent = await _on(self._model, self._hear_those_held, jobs)
        for task in absent:
            latecomers.create_task(self._load_and_hear(jobs, hearing, task))

    def _hear_those_held(self, jobs: Sequence[_Job]) -> tuple[Hearing, list[str]]:
        """Gives the woken experts that are not in memory."""
        predictor, tally, absent = jobs[0].predictor, self._tally, []
        tally.note("batch_size", len(jobs))
        with tally.timing("backbone"):
            encoding = predictor.workload.encode([job.prepared for job in jobs])
        with tally.timing("gates"):
            hearing = predictor.route(encoding, [job.among for job in jobs])
        _deliver(jobs, hearing.failures)
        for task in hearing.shares:
            expert = self._experts.held(predictor.snapshot.task(task))
            tally.note("expert_cache_misses" if expert is None else "expert_cache_hits")
            if expert is None:
                absent.append(task)
            else:
                self._hear(jobs, hearing, task, expert)
        return hearing, absent

    async def _load_and_hear(self, jobs: Sequence[_Job], hearing: Hearing, task: str) -> None:
        with _failing([jobs[row] for row in hearing.shares[task]]):
            async with self._loading:
                expert = await _on(self._loaders, jobs[0].predictor.expert, task)
                await _on(self._model, self._hear, jobs, hearing, task, expert)

    def _hear(self, jobs: Sequence[_Job], hearing: Hearing, task: str, expert: Expert) -> None:
        with self._tally.timing("experts"):
            outcomes = hearing.hear(task, expert)
        _deliver(jobs, outcomes)


def _deliver(jobs: Sequence[_Job], outcomes: Mapping[int, Decision | ExpertGateError]) -> None:
    """Hand each row's outcome to its caller, from any thread."""
    for row, outcome in outcomes.items():
        future = jobs[row].decision
        future.get_loop().call_soon_threadsafe(_settle, future, outcome)


def _settle(future: "asyncio.Future[Decision]", outcome: Decision | Exception) -> None:
    if future.done():
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)


@contextmanager
def _failing(jobs: Iterable[_Job]) -> Iterator[None]:
    """A fault goes to the callers that it concerns, and the engine carries on."""
    try:
        yield
    except Exception as error:
        for job in jobs:
            _settle(job.decision, error)


async def _on(threads: Executor, function: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(threads, function, *arguments)
