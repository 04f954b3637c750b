import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.inference.experts import ExpertCache
from orchestrator.serving.metrics import MetricsBuffer
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_expert, load_workload


@pytest.fixture(scope="module")
def store(learned):
    return Store(learned)


@pytest.fixture(scope="module")
def workload(store):
    return load_workload(store)


def size(store, task):
    return sum(weight.nbytes for weight in load_expert(store, task).weights.values())


def loads(recorder):
    return sum(event.metric == "expert_load_seconds" for event in recorder.drain())


def test_the_least_recently_used_expert_makes_room(store, workload):
    shapes, stripes, digits = store.snapshot().tasks.values()
    bound = size(store, digits) + size(store, stripes)
    experts = ExpertCache(store, workload, bound)
    first = experts[shapes]
    experts[stripes]
    assert experts.cached(shapes) is first
    experts[digits]
    assert [bool(experts.cached(task)) for task in (shapes, stripes, digits)] == [True, False, True]
    assert experts.size_bytes == size(store, digits) + size(store, shapes) <= bound


def test_an_expert_larger_than_the_cache_is_loaded_only_once(store, workload):
    digits = store.snapshot().task("digits")
    experts = ExpertCache(store, workload, 1000, recorder := MetricsBuffer())
    assert experts[digits] is experts[digits]
    assert loads(recorder) == 1


def test_the_same_weights_under_other_class_names_are_another_expert(store, workload):
    experts, shapes = ExpertCache(store, workload), store.snapshot().task("shapes")
    renamed = shapes.model_copy(update={"details": shapes.details | {"classes": ["O", "V"]}})
    assert (experts[shapes].classes, experts[renamed].classes) == (
        ["circle", "triangle"],
        ["O", "V"],
    )


def test_threads_that_want_one_expert_share_its_load(store, workload):
    digits, start = store.snapshot().task("digits"), threading.Barrier(4)
    experts = ExpertCache(store, workload, recorder=(recorder := MetricsBuffer()))

    def want(_):
        start.wait()
        return experts[digits]

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(want, range(4)))) == loads(recorder) == 1
