"""The server under load, in turn with the textbook design on LitServe."""

import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle, groupby, islice, product
from operator import attrgetter
from pathlib import Path
from statistics import harmonic_mean, median

import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.speed.bench import Bench
from benchmarks.speed.load import Run, load, summarise
from benchmarks.speed.turns import parked
from benchmarks.tables import Row, Tables
from orchestrator import Ensemble
from orchestrator.progress import begin
from orchestrator.serving.client import session
from orchestrator.serving.server import claimed_port
from workloads.batching import BATCH_SIZE, batched

OURS = "Expert Gate"
ROUNDS = 5
LOADS = {32: 512, 1: 32}
"""Requests in a round, for each number of clients."""
WARM_UP = 256
STAGES = ("decode", "backbone", "gates", "experts")
START_SECONDS = 300

LONG_RUN = 10_000
SMALL_CACHE_MB = 256


def speed(bench: Bench) -> Tables:
    """The servers take short turns, since a shared machine's speed drifts."""
    with ExitStack() as stack:
        starts = {OURS: Ensemble.open(bench.store, progress=bench.progress).serve(port=0)} | {
            f"LitServe, workers: {n}": _textbook(bench.store, n) for n in (1, 2)
        }
        servers = {name: stack.enter_context(parked(start)) for name, start in starts.items()}
        for turn in servers.values():
            with turn() as url:
                load(url, bench.cases[-WARM_UP:], BATCH_SIZE)

        runs: dict[tuple[str, int], list[Run]] = defaultdict(list)
        spent: dict[int, dict[str, float]] = {n: defaultdict(float) for n in LOADS}
        bare, alone, advance = [], [], begin(bench.progress, "timing", ROUNDS)
        for cases in islice(batched(bench.cases, max(LOADS.values())), ROUNDS):
            bare.append(bench.bare_rate())
            alone.append(bench.bare_latency())
            for (name, turn), (clients, count) in product(servers.items(), LOADS.items()):
                with turn() as url:
                    before = _scrape(url) if name == OURS else {}
                    runs[name, clients].append(load(url, cases[:count], clients))
                    for key, total in _scrape(url).items() if name == OURS else ():
                        spent[clients][key] += total - before[key]
            advance(1)

    rows = {key: summarise(own) for key, own in runs.items()}
    ours, *peers = (rows[name, max(LOADS)]["requests a second"] for name in servers)
    ratios = {
        "bare backbone, images a second": harmonic_mean(bare),
        "ours over it": ours / harmonic_mean(bare),
        "ours over LitServe's best": ours / max(peers),
        "one bare image, ms": 1000 * median(alone),
        "our p50 alone over it": rows[OURS, 1]["p50, ms"] / (1000 * median(alone)),
    }
    return {
        "Serving": [{"server": name, "clients": n} | row for (name, n), row in rows.items()],
        "Serving: ratios": [ratios],
        "Serving: ms for a request": [{"clients": n} | _stages(spent[n]) for n in LOADS],
    }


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
    """Scrape each metric, summed over its labels except `stage`."""
    totals: dict[str, float] = defaultdict(float)
    with session() as client:
        for family in text_string_to_metric_families(client.get(f"{url}/metrics").text):
            for sample in family.samples:
                name = sample.name.removeprefix("expertgate_")
                totals[sample.labels.get("stage", name)] += sample.value
    return totals


def _stages(spent: dict[str, float]) -> Row:
    """Return the time that a thread spent in each stage, whether running or waiting for a core."""
    count = spent["batch_size_sum"]
    stages = {stage: 1000 * spent[stage] / count for stage in STAGES}
    return {"mean batch": count / spent["batch_size_count"], **stages}


@contextmanager
def _textbook(store: Path, workers: int) -> Iterator[str]:
    with claimed_port("127.0.0.1", 0) as port:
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
