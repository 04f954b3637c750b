"""Shares queues and threads among callers in turn, so that one's flood holds up no other."""

import asyncio
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakValueDictionary


class FairQueue[T]:
    """A round-robin queue, for one event loop."""

    def __init__(self) -> None:
        self._queues: dict[Hashable, deque[T]] = {}
        self._has_items = asyncio.Event()

    def put(self, caller: Hashable, item: T) -> None:
        """Add an item behind the caller's others."""
        self._queues.setdefault(caller, deque()).append(item)
        self._has_items.set()

    async def take(self, most: int) -> list[T]:
        """Wait for an item, then take up to `most`, one from each caller in turn."""
        while not self._queues:
            self._has_items.clear()
            await self._has_items.wait()
        items: list[T] = []
        while self._queues and len(items) < most:
            queue = self._queues.pop(caller := next(iter(self._queues)))
            items.append(queue.popleft())
            if queue:
                self._queues[caller] = queue
        return items


class FairPool:
    """A thread pool in which each caller can queue only enough to keep the threads busy."""

    def __init__(self, threads: int, name: str) -> None:
        self._pool, self._depth = ThreadPoolExecutor(threads, name), 2 * threads
        self._slots: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()

    async def run[T](self, caller: Hashable, work: Callable[..., T], *arguments: Any) -> T:
        """Call a function on one of the threads."""
        async with self._slots.setdefault(caller, asyncio.Semaphore(self._depth)):
            return await asyncio.get_running_loop().run_in_executor(self._pool, work, *arguments)
