"""Decodes uploads in bounded memory, with no small one waiting behind a large one."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

from orchestrator.serving.metrics import Tally
from workloads.base import Data, Workload
from workloads.errors import ExpertGateError

SMALL_BYTES = 16 << 20
MEDIUM_BYTES = 128 << 20
MEDIUM_THREADS = 4


class Decoders:
    """A pool of threads for each size of input, once decoded. The largest go one at a time."""

    def __init__(self, workload: Workload, tally: Tally, cores: int) -> None:
        self._workload, self._tally = workload, tally
        self._small = ThreadPoolExecutor(cores, "small-decoder")
        self._medium = ThreadPoolExecutor(min(cores, MEDIUM_THREADS), "medium-decoder")
        self._large = ThreadPoolExecutor(1, "large-decoder")

    async def prepare(self, content: bytes) -> Any:
        """One upload, as `Workload.prepare` gives it."""
        run = asyncio.get_running_loop().run_in_executor
        size, prepared = await run(self._small, self._decode_if_small, content)
        if size <= SMALL_BYTES:
            return prepared
        pool = self._medium if size <= MEDIUM_BYTES else self._large
        return await run(pool, self._decode, content)

    def _decode_if_small(self, content: bytes) -> tuple[int, Any]:
        size = self._workload.decoded_size(content)
        return size, self._decode(content) if size <= SMALL_BYTES else None

    def _decode(self, content: bytes) -> Any:
        with self._tally.timing("decode"):
            samples = list(islice(self._workload.inputs(Data(content)), 2))
            if len(samples) != 1:
                raise ExpertGateError(
                    f"This holds {'several inputs' if samples else 'no input'}. "
                    "Send one as the body, or each as a multipart file of its own."
                )
            return self._workload.prepare(samples[0].load())
