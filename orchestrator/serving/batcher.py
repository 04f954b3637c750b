"""Decodes uploads, and gathers inputs from concurrent requests into batches for the Engine."""

import asyncio
import time
from collections.abc import AsyncIterator, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from itertools import islice
from typing import Any, NamedTuple

from orchestrator.inference.engine import Engine
from orchestrator.inference.pending import Query, Results
from orchestrator.inference.prediction import Prediction
from orchestrator.progress import Recorder
from orchestrator.serving.fairness import FairPool, FairQueue
from orchestrator.serving.http.limits import AT_ONCE
from workloads.base import Data, Workload
from workloads.batching import BATCH_SIZE
from workloads.errors import ExpertGateError
from workloads.parallel import torch_pool

SMALL_BYTES = 16 << 20
MEDIUM_BYTES = 128 << 20
MEDIUM_THREADS = 4
PATIENCE, MAX_PATIENCE = 0.05, 0.02
"""How long a batch waits for another input: a share of the last one's time, and in seconds."""


class Decoder:
    """Decodes uploads on a thread pool for each size class.

    That bounds memory, since the largest go one at a time, and lets small uploads pass large ones.
    """

    def __init__(self, workload: Workload, recorder: Recorder, cores: int) -> None:
        self._workload, self._recorder = workload, recorder
        self._small = FairPool(cores, "small-decoder")
        self._medium = FairPool(min(cores, MEDIUM_THREADS), "medium-decoder")
        self._large = FairPool(1, "large-decoder")

    async def decode(self, content: bytes, caller: Hashable = None) -> Any:
        """Return the result of `Workload.prepare` for one upload."""
        size, prepared = await self._small.run(caller, self._decode_if_small, content)
        if size <= SMALL_BYTES:
            return prepared
        pool = self._medium if size <= MEDIUM_BYTES else self._large
        return await pool.run(caller, self._decode, content)

    def _decode_if_small(self, content: bytes) -> tuple[int, Any]:
        size = self._workload.decoded_size(content)
        return size, self._decode(content) if size <= SMALL_BYTES else None

    def _decode(self, content: bytes) -> Any:
        with self._recorder.timing("decode"):
            samples = list(islice(self._workload.inputs(Data(content)), 2))
            if len(samples) != 1:
                raise ExpertGateError(
                    f"This holds {'several inputs' if samples else 'no input'}. "
                    "Send one as the body, or each as a multipart file of its own."
                )
            return self._workload.prepare(samples[0].load())


class _Request(NamedTuple):
    prepared: Any
    query: Query
    result: asyncio.Future[Prediction]


class Batcher:
    """Dynamic batching: the inputs that arrive while one batch runs form the next.

    One batch serves every namespace and version. If more are waiting than fit, callers take turns.
    """

    def __init__(self, engine: Engine, concurrency: int = 1, cores: int = 1) -> None:
        """`concurrency` batches run at once, and share the cores. A lone input has them all."""
        self._engine, self._concurrency = engine, concurrency
        # Uncapped, one large batch holds most callers while the other thread runs tiny ones.
        self._max_batch = BATCH_SIZE // concurrency
        self._queue: FairQueue[_Request] = FairQueue()
        self._filling = asyncio.Lock()
        self._sharing = torch_pool(concurrency, max(1, cores // concurrency), "model")
        self._alone, self._running = torch_pool(1, cores, "lone-model"), 0
        # For batches that wait for an expert to load. Threads start only as they are needed.
        self._waiting_threads = ThreadPoolExecutor(AT_ONCE["inputs"], "waiting-batch")

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Run batches on the current event loop for a block."""
        loops = [asyncio.create_task(self._run_batches()) for _ in range(self._concurrency)]
        try:
            yield
        finally:
            for loop in loops:
                loop.cancel()

    async def predict(self, prepared: Any, query: Query, caller: Hashable = None) -> Prediction:
        """Predict one input, as part of the next batch."""
        result = asyncio.Future[Prediction]()
        self._queue.put(caller, _Request(prepared, query, result))
        return await result

    async def _run_batches(self) -> None:
        run = asyncio.get_running_loop().run_in_executor
        patience = 0.0
        while True:
            requests = await self._fill_batch(patience)
            # A caller may have given up.
            if not (batch := [request for request in requests if not request.result.done()]):
                continue
            inputs = [request.prepared for request in batch]
            rounds = self._engine.predict(inputs, [request.query for request in batch])
            is_alone = not self._running and len(batch) == 1
            self._running, start = self._running + 1, time.monotonic()
            # Later rounds wait for experts to load, so they must not hold up the next batch.
            threads = self._alone if is_alone else self._sharing
            if await run(threads, _deliver, batch, islice(rounds, 1)) < len(batch):
                self._waiting_threads.submit(_deliver, batch, rounds)
            self._running -= 1
            del rounds  # it holds the batch's activations
            patience = 0 if is_alone else min(MAX_PATIENCE, PATIENCE * (time.monotonic() - start))

    async def _fill_batch(self, patience: float) -> list[_Request]:
        """Wait for one input, and then for more while they come under `patience` seconds apart."""
        async with self._filling:
            requests = await self._queue.take(self._max_batch)
            with suppress(TimeoutError):
                while patience and (room := self._max_batch - len(requests)):
                    requests += await asyncio.wait_for(self._queue.take(room), patience)
            return requests


def _deliver(batch: Sequence[_Request], rounds: Iterator[Results]) -> int:
    """Run rounds of a batch on this thread, hand each result to its caller, and count them."""
    loop, delivered = batch[0].result.get_loop(), 0
    try:
        for results in rounds:
            loop.call_soon_threadsafe(_set_results, batch, results)
            delivered += len(results)
    except Exception as error:  # it goes to the callers who still wait, and the server carries on
        failed: Results = dict.fromkeys(range(len(batch)), error)
        loop.call_soon_threadsafe(_set_results, batch, failed)
        return len(batch)
    return delivered


def _set_results(batch: Sequence[_Request], results: Results) -> None:
    for row, result in results.items():
        if (future := batch[row].result).done():
            continue
        if isinstance(result, Exception):
            future.set_exception(result)
        else:
            future.set_result(result)
