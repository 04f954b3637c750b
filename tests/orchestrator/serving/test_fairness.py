import asyncio
import threading
from contextlib import ExitStack

import pytest
from fastapi import HTTPException

from orchestrator.serving.fairness import FairPool, FairQueue
from orchestrator.serving.http.limits import AT_ONCE, HEADROOM, Capacity


def test_a_batch_takes_from_each_caller_in_turn():
    async def scenario():
        queue = FairQueue()
        for number in range(50):
            queue.put("flood", number)
        queue.put("other", "a")
        queue.put("other", "b")
        return await queue.take(3), await queue.take(3)

    assert asyncio.run(scenario()) == ([0, "a", 1], ["b", 2, 3])


def test_a_caller_does_not_wait_for_anothers_backlog_in_a_pool():
    async def scenario():
        pool, go, order = FairPool(1, "test"), threading.Event(), []
        calls = [
            asyncio.create_task(pool.run(caller, lambda c: go.wait(60) and order.append(c), caller))
            for caller in [*["flood"] * 20, "other"]
        ]
        await asyncio.sleep(0)
        go.set()
        await asyncio.gather(*calls)
        return order

    assert asyncio.run(scenario()).index("other") == 2


def fill(stack, capacity, caller):
    for admitted in range(1000):
        try:
            stack.enter_context(capacity.reservation(caller))
        except HTTPException:
            return admitted
    raise AssertionError("there is no limit")


def test_one_caller_can_fill_a_replica_and_others_still_get_their_share():
    limit, capacity = AT_ONCE["requests"], Capacity()
    with ExitStack() as stack:
        admitted = [fill(stack, capacity, caller) for caller in range(6)]
    assert admitted[:3] == [limit, limit // 2, limit // 3]
    assert sum(admitted) == HEADROOM * limit
    with ExitStack() as stack:
        assert fill(stack, capacity, "later") == limit


def test_a_callers_only_request_may_be_larger_than_its_share():
    capacity = Capacity()
    with ExitStack() as stack:
        for caller in range(8):
            stack.enter_context(capacity.reservation(caller))("inputs", AT_ONCE["inputs"] // 8)
        stack.enter_context(capacity.reservation("quiet"))("inputs", 64)
        with pytest.raises(HTTPException):
            stack.enter_context(capacity.reservation("quiet"))("inputs", 1)
