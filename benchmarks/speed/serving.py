"""The server under load, in turn with the textbook design on LitServe."""

import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import cycle, groupby, islice
from operator import attrgetter
from pathlib import Path
from statistics import fmean

import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.speed.bench import Bench
from benchmarks.speed.load import load
from benchmarks.tables import Row, Tables
from orchestrator import Ensemble
from orchestrator.progress import begin
from orchestrator.serving.client import session
from orchestrator.serving.server import claim_port
from workloads.batching import BATCH_SIZE

LOADS = {32: 1024, 1: 128}
"""Requests, for each number of clients."""
WARM_UP = 192
STAGES = ("decode", "backbone", "gates", "experts")
START_SECONDS = 300

LONG_RUN = 10_000
SMALL_CACHE_MB = 256


def speed(bench: Bench) -> Tables:
    rows: list[Row] = []
    stages, bare = [], [bench.bare_rate()]
    with Ensemble.open(bench.store, progress=bench.progress).serve(port=0) as url:
        load(url, bench.cases[-WARM_UP:], BATCH_SIZE)
        for clients, count in LOADS.items():
            before = _scrape(url)
            rows.append({"server": "Expert Gate"} | load(url, bench.cases[:count], clients))
            spent = {name: total - before[name] for name, total in _scrape(url).items()}
            stages.append(_where_the_time_goes(rows[-1], spent, count))
    for workers in (1, 2):
        bare.append(bench.bare_rate())
        begin(bench.progress, name := f"LitServe, workers: {workers}")
        with _textbook(bench.store, workers) as url:
            load(url, bench.cases[-WARM_UP:], BATCH_SIZE)
            for clients, count in LOADS.items():
                rows.append({"server": name} | load(url, bench.cases[:count], clients))
    ours, *peers = (row["requests a second"] for row in rows if row["clients"] == max(LOADS))
    ratios = {
        "bare backbone, images a second": fmean(bare),
        "ours over it": ours / fmean(bare),
        "ours over LitServe's best": ours / max(peers),
    }
    return {"Serving": rows, "Serving: ratios": [ratios], "Serving: ms for a request": stages}


def memory(bench: Bench) -> Tables:
    """The tasks take turns, a batch's worth each, through a cache that holds few of them."""
    task_of = attrgetter("task")
    turns = [cycle(list(own)) for _, own in groupby(sorted(bench.cases, key=task_of), task_of)]
    cases = (case for turn in cycle(turns) for case in islice(turn, BATCH_SIZE))
    rows, step = [], LONG_RUN // 10
    with Ensemble.open(bench.store).serve(port=0, cache_mb=SMALL_CACHE_MB) as url:
        advance = begin(bench.progress, "sending requests", LONG_RUN)
        for sent in range(step, LONG_RUN + 1, step):
            load(url, list(islice(cases, step)), BATCH_SIZE)
            loads = _scrape(url)["expert_load_seconds_count"]
            rows.append({"requests": sent, "experts loaded": round(loads)} | _megabytes())
            advance(step)
    return {"Serving: memory": rows}


def _megabytes() -> Row:
    family = psutil.Process().children(recursive=True)
    sizes = {" ".join(p.cmdline()) + str(p.pid): p.memory_full_info().pss >> 20 for p in family}
    replica = sum(size for name, size in sizes.items() if "ServeReplica" in name)
    return {"replica, MB": replica, "the rest of Ray, MB": sum(sizes.values()) - replica}


def _scrape(url: str) -> dict[str, float]:
    """Each metric summed over its labels, but for the stages."""
    totals: dict[str, float] = defaultdict(float)
    with session() as client:
        for family in text_string_to_metric_families(client.get(f"{url}/metrics").text):
            for sample in family.samples:
                name = sample.name.removeprefix("expertgate_")
                if not name.endswith("_created"):
                    totals[sample.labels.get("stage", name)] += sample.value
    return totals


def _where_the_time_goes(result: Row, spent: dict[str, float], count: int) -> Row:
    """Decoding has threads of its own, so under load it overlaps the other stages."""
    stages = {stage: 1000 * spent[stage] / count for stage in STAGES}
    return {
        "clients": result["clients"],
        "mean batch": spent["batch_size_sum"] / spent["batch_size_count"],
        **stages,
        "all": 1000 / result["requests a second"],
    }


@contextmanager
def _textbook(store: Path, workers: int) -> Iterator[str]:
    port = claim_port("127.0.0.1", 0)
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "benchmarks.speed.textbook", *map(str, (store, port, workers))]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as server:
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _healthy(url):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("LitServe did not start.")
                time.sleep(0.5)
            yield url
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def _healthy(url: str) -> bool:
    with suppress(requests.RequestException), session() as client:
        return client.get(f"{url}/health", timeout=5).ok
    return False
