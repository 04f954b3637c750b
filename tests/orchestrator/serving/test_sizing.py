import pytest

from orchestrator import ExpertGateError
from orchestrator.runtime.nodes import Node
from orchestrator.serving.settings import ServeSettings
from orchestrator.serving.sizing import plan_replicas

CPU, GPUS = Node(8), Node(8, 2)


def sized(nodes, can_grow=False, **options):
    return plan_replicas(ServeSettings(store="any", **options), nodes, can_grow)


def test_by_default_there_is_at_most_a_replica_for_each_gpu_or_else_each_node():
    assert sized([CPU] * 3) == (3, 0, 1)
    assert sized([CPU, GPUS, GPUS]) == (4, 0.501, 2)
    assert sized([CPU], replicas=2) == (2, 0, 2)


def test_replicas_that_cannot_fit_are_refused_with_the_numbers():
    with pytest.raises(ExpertGateError, match=r"2 GPUs\. That is room for 4 replicas at 0\.4"):
        sized([GPUS], gpus=0.4, replicas=5)
    with pytest.raises(ExpertGateError, match="0 GPUs"):
        sized([CPU], gpus=0.5)
    with pytest.raises(ExpertGateError, match="`max_replicas` is 2, below the 3"):
        sized([CPU], replicas=3, max_replicas=2)


def test_only_a_cluster_that_cannot_grow_is_sized_for_the_most_replicas():
    assert sized([GPUS], max_replicas=6) == (6, 0.251, 6)
    assert sized([GPUS], can_grow=True, max_replicas=6) == (6, 0.501, 2)
    with pytest.raises(ExpertGateError, match=r"room for 16 replicas .* Lower `max_replicas`"):
        sized([GPUS], max_replicas=17)
