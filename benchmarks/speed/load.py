"""A bounded load on a server on this machine: clients that each wait for one reply at a time."""

import asyncio
import time
from collections.abc import Sequence
from itertools import cycle
from statistics import fmean, quantiles
from typing import NamedTuple

import aiohttp

from benchmarks.speed.bench import Case
from benchmarks.tables import Row


class Run(NamedTuple):
    seconds: float
    latencies: list[float]
    right: list[bool]


def load(url: str, cases: Sequence[Case], clients: int, keys: Sequence[str] = ("",)) -> Run:
    """The requests use the API keys in turn. Any reply but 200 ends the benchmark."""
    waiting, seconds, right = zip(cases, cycle(keys)), [], []

    async def client(session: aiohttp.ClientSession) -> None:
        for case, key in waiting:
            (form := aiohttp.FormData()).add_field("file", case.image, filename="image")
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            sent = time.perf_counter()
            async with session.post(f"{url}/predict", data=form, headers=headers) as reply:
                right.append(case.answered_by(await reply.json()))
            seconds.append(time.perf_counter() - sent)

    async def all_clients() -> None:
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            await asyncio.gather(*(client(session) for _ in range(clients)))

    start = time.perf_counter()
    asyncio.run(all_clients())
    return Run(time.perf_counter() - start, seconds, right)


def summarise(runs: Sequence[Run]) -> Row:
    latencies = [seconds for run in runs for seconds in run.latencies]
    cuts = quantiles(latencies, n=100, method="inclusive")
    return {
        "requests a second": len(latencies) / sum(run.seconds for run in runs),
        "p50, ms": round(1000 * cuts[49]),
        "p99, ms": round(1000 * cuts[98]),
        "accuracy": fmean(right for run in runs for right in run.right),
    }
