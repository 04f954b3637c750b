"""An actor through which a driver hands a running job its orders, one at a time."""

import asyncio
from typing import Any

import ray

from orchestrator.runtime.nodes import current_node, node_affinity


class Mailbox:
    """It keeps the current order, so that workers that are restarted take it up again.

    Orders and results are opaque here, since reading them would mean importing torch.
    """

    def __init__(self) -> None:
        self._number, self._changed = 0, asyncio.Condition()
        self._order: bytes | None = None
        self._result: bytes | None = None

    async def submit(self, order: bytes) -> bytes | None:
        """For the driver: post an order, and wait for its result."""
        async with self._changed:
            self._number, self._order, self._result = self._number + 1, order, None
            self._changed.notify_all()
            result = await self._changed.wait_for(lambda: self._result)
            self._order = None
            return result

    async def take(self, after: int) -> tuple[int, bytes]:
        """For a worker: wait for an order with a later number than this."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._order and self._number > after)
            assert self._order
            return self._number, self._order

    async def reply(self, result: bytes) -> None:
        """For a worker: give the current order's result."""
        async with self._changed:
            self._result = result
            self._changed.notify_all()


def start_mailbox() -> Any:
    """Start a Mailbox on this node, and return its handle."""
    actor: Any = ray.remote(Mailbox)
    return actor.options(num_cpus=0, scheduling_strategy=node_affinity(current_node())).remote()
