"""Spreads work over this process's cores."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context

import torch

MIN_ROWS_PER_CORE = 7
"""A smaller forward pass is slower on a core of its own than as part of one on all of them."""
MAX_READERS = 8
"""The most inputs that are decoded at once. Each may be a large photo."""

_setting_threads = threading.Lock()
_pools = threading.local()


def torch_pool(workers: int, threads: int, name: str) -> ThreadPoolExecutor:
    """Make a pool in which each worker's torch operations use this many threads."""

    def limit_threads() -> None:
        with _setting_threads:
            default = torch.get_num_threads()
            torch.set_num_threads(threads)
            # That also set the default for threads yet to start, which another thread can undo.
            (restore := threading.Thread(target=torch.set_num_threads, args=[default])).start()
            restore.join()

    # All start now. One that started later could lend its limit to a thread of the caller's.
    pool, started = ThreadPoolExecutor(workers, name, limit_threads), threading.Barrier(workers)
    list(pool.map(lambda _: started.wait(), range(workers)))
    return pool


def cores_for(rows: int, device: torch.device) -> int:
    """Return how many forward passes at once suit this many inputs."""
    cores = torch.get_num_threads()
    return cores if device.type == "cpu" and rows >= MIN_ROWS_PER_CORE * cores else 1


def map_passes[K, T](run: Callable[[K], T], passes: Sequence[K], device: torch.device) -> list[T]:
    """Run forward passes, each on a core of its own if there are enough to keep all cores busy.

    That is faster than each in turn on all cores, which wait for one another after every operation.
    """
    cores = torch.get_num_threads()
    is_even = len(passes) % cores == 0 or len(passes) >= 4 * cores
    pool = _single_threaded(cores) if device.type == "cpu" and cores > 1 and is_even else None
    return list(pool.map(run, passes) if pool else map(run, passes))


def map_ahead[K, T](
    work: Callable[[K], T], items: Iterable[K], is_threaded: Callable[[K], bool]
) -> Iterator[T]:
    """Yield `work(item)` in order. Those that `is_threaded` selects are done a few at a time."""
    readers, pending = min(torch.get_num_threads(), MAX_READERS), deque[Future[T]]()
    for item in items:
        if readers > 1 and is_threaded(item):
            pending.append(_single_threaded(readers).submit(copy_context().run, work, item))
            if len(pending) > 2 * readers:
                yield pending.popleft().result()
        else:
            while pending:
                yield pending.popleft().result()
            yield work(item)
    yield from (each.result() for each in pending)


def _single_threaded(workers: int) -> ThreadPoolExecutor:
    """Return the calling thread's own pool. A forked child has none of its parent's threads."""
    pools: dict[str, ThreadPoolExecutor] = vars(_pools)
    if (key := f"{os.getpid()} {workers}") not in pools:
        pools[key] = torch_pool(workers, 1, "core")
    return pools[key]
