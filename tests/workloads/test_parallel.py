import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from workloads.base import Sample
from workloads.errors import ExpertGateError
from workloads.hardware import CPU
from workloads.loading import decode_all
from workloads.parallel import map_passes, torch_pool


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_passes_get_a_core_each_and_other_threads_keep_theirs():
    assert map_passes(lambda n: (n, torch.get_num_threads()), range(2), CPU) == [(0, 1), (1, 1)]
    assert map_passes(lambda _: torch.get_num_threads(), range(1), CPU) == [2]
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == 2


def test_a_new_pool_does_not_limit_a_thread_that_starts_just_after_its_first_work():
    for _ in range(100):
        with torch_pool(2, 1, "test") as pool, ThreadPoolExecutor(1) as later:
            assert list(pool.map(lambda _: torch.get_num_threads(), range(2))) == [1, 1]
            assert later.submit(torch.get_num_threads).result() == 2


def test_two_callers_do_not_share_their_cores():
    together = threading.Barrier(4, timeout=60)

    def call(_):
        return map_passes(lambda _: together.wait(), range(2), CPU)

    with ThreadPoolExecutor(2) as callers:
        assert {place for own in callers.map(call, range(2)) for place in own} == {0, 1, 2, 3}


def test_only_files_are_decoded_on_other_threads_and_the_order_holds():
    def decode(loaded):
        if loaded == b"bad":
            raise ExpertGateError("It is damaged.")
        return loaded, threading.current_thread() is threading.main_thread()

    contents = [*(b"%d" % n for n in range(9)), "an object", b"bad", b"last"]
    samples = [Sample("", lambda content=content: content) for content in contents]
    *results, bad, last = (result for _, result in decode_all(decode, samples))
    assert results == [(content, content == "an object") for content in contents[:10]]
    assert (str(bad), last) == ("It is damaged.", (b"last", False))
