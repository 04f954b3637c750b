import pytest
import ray
from ray.core.generated.autoscaler_pb2 import ClusterConfig, NodeGroupConfig

from orchestrator import ExpertGateError
from orchestrator.runtime.cluster import connected
from orchestrator.runtime.nodes import Node, max_cluster
from orchestrator.runtime.workers import plan_workers

MIXED = [Node(4), Node(32, 4), Node(8, 1)]


@pytest.mark.parametrize(
    ("number", "gpu", "nodes", "planned"),
    [
        (1, None, [Node(2)], (1, 2, False)),
        (2, None, [Node(2)], (2, 1, False)),
        (1, None, MIXED, (1, 8, True)),
        (5, None, MIXED, (5, 8, True)),
        (1, False, MIXED, (1, 16, False)),
        (11, False, MIXED, (11, 4, False)),
    ],
)
def test_workers_get_the_most_cpus_with_which_they_all_fit(number, gpu, nodes, planned):
    assert plan_workers(number, gpu, nodes)[:3] == planned


@pytest.mark.parametrize(
    ("number", "gpu", "nodes", "message"),
    [
        (3, None, [Node(2)], "2 CPUs and 0 GPUs. That is room for 2 workers, not 3"),
        (1, True, [Node(2)], "room for 0 GPU workers, not 1"),
        (6, None, MIXED, "44 CPUs and 5 GPUs. That is room for 5 GPU workers, not 6"),
    ],
)
def test_more_than_fits_is_refused_with_the_numbers(number, gpu, nodes, message):
    with pytest.raises(ExpertGateError, match=message):
        plan_workers(number, gpu, nodes)


@pytest.mark.ray
def test_nodes_that_an_autoscaler_can_add_are_counted(cluster):
    groups = [
        NodeGroupConfig(resources={"CPU": 2}, max_count=1),
        NodeGroupConfig(resources={"CPU": 8, "GPU": 1}, max_count=3),
    ]
    with connected(cluster):
        assert len(max_cluster()) == 1
        report = ray._private.worker.global_worker.gcs_client.report_cluster_config
        report(ClusterConfig(node_group_configs=groups).SerializeToString())
        try:
            assert max_cluster() == [Node(2), *[Node(8, 1)] * 3]
        finally:
            report(ClusterConfig().SerializeToString())
