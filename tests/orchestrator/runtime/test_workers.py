import pytest

from orchestrator import ExpertGateError
from orchestrator.runtime.nodes import Node
from orchestrator.runtime.workers import plan_workers

MIXED = [Node(4), Node(32, 4), Node(8, 1)]


@pytest.mark.parametrize(
    ("number", "gpu", "nodes", "planned"),
    [
        (1, None, [Node(2)], (1, 2, 0)),
        (2, None, [Node(2)], (2, 1, 0)),
        (1, None, MIXED, (1, 8, 0.6)),
        (5, None, MIXED, (5, 8, 0.6)),
        (1, False, MIXED, (1, 16, 0)),
        (11, False, MIXED, (11, 4, 0)),
    ],
)
def test_workers_get_the_most_cpus_with_which_they_all_fit(number, gpu, nodes, planned):
    assert plan_workers(number, gpu, nodes)[:3] == planned


@pytest.mark.parametrize(
    ("number", "served", "share", "padded"),
    [(2, (0.5, 0.5), 0.6, 0), (3, (0.5, 0.5), 0.4, 2), (4, (0.5, 0.85), 0.1, 2)],
)
def test_workers_join_replicas_only_if_idle_gpus_are_too_few(number, served, share, padded):
    workers = plan_workers(number, None, [Node(8, 4, served)])
    assert (workers.gpu_share, workers.padded_gpus) == (share, padded)
    assert workers.demand.room_on([Node(8, 4, served)]) >= number


@pytest.mark.parametrize(
    ("number", "gpu", "nodes", "message"),
    [
        (3, None, [Node(2)], "2 CPUs and 0 GPUs. That is room for 2 workers, not 3"),
        (1, True, [Node(2)], "room for 0 GPU workers, not 1"),
        (6, None, MIXED, "44 CPUs and 5 GPUs. That is room for 5 GPU workers, not 6"),
        (2, None, [Node(8, 2, (0.95,))], "replicas on 1. That is room for 1 GPU worker, not 2"),
    ],
)
def test_more_than_fits_is_refused_with_the_numbers(number, gpu, nodes, message):
    with pytest.raises(ExpertGateError, match=message):
        plan_workers(number, gpu, nodes)
