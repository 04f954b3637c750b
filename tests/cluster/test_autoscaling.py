"""Ray's real autoscaler, on its fake provider: a head with no CPUs, and up to two GPU nodes."""

import os
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import pytest
import requests
from ray import serve
from ray.autoscaler._private.fake_multi_node.node_provider import (
    FAKE_HEAD_NODE_ID,
    FAKE_HEAD_NODE_TYPE,
)
from ray.autoscaler._private.monitor import BASE_READONLY_CONFIG

from orchestrator import Ensemble, ExpertGateError
from orchestrator.gating.actors import GatePool
from orchestrator.progress import silent
from orchestrator.runtime.cluster import connected
from orchestrator.runtime.launcher import private_ray
from orchestrator.runtime.nodes import alive_nodes, is_autoscaled
from orchestrator.runtime.workers import acquire_workers
from tests.cluster.support import JOB_PATH, placements, served, submit
from tests.support import encoded, eventually, shapes

pytestmark = [pytest.mark.ray, pytest.mark.multinode]

ROOT = Path(__file__).parents[2]
IDLE_SECONDS = 15
MEMORY = {"object_store_memory": 256 << 20}
GPU_NODE = {"CPU": 1, "GPU": 1}


@contextmanager
def autoscaled(version, resources=GPU_NODE, provider="Provider", jobs=False):
    kinds = {
        FAKE_HEAD_NODE_TYPE: {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "worker": {"resources": resources | MEMORY, "node_config": {}, "max_workers": 2},
    }
    config = BASE_READONLY_CONFIG | {
        "cluster_name": "tests",
        "max_workers": 2,
        "idle_timeout_minutes": IDLE_SECONDS / 60,
        "provider": {
            "type": "external",
            "module": f"tests.cluster.providers.{provider}",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
            "launch_multiple": version == 2,
        },
        "available_node_types": kinds,
        "head_node_type": FAKE_HEAD_NODE_TYPE,
    }
    environment = {
        "PATH": JOB_PATH,
        "PYTHONPATH": str(ROOT),
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_FAKE_CLUSTER": "1",
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
        "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
        "RAY_enable_autoscaler_v2": str(version - 1),
    }
    with ExitStack() as stack:
        with mock.patch.dict(os.environ, environment):
            cluster = stack.enter_context(private_ray(jobs=jobs, cpus=0, autoscaler=config))
        stack.enter_context(connected(cluster.address))
        eventually(is_autoscaled, 60)
        yield cluster


def workers_up():
    return {node.id for node in alive_nodes() if not node.is_head}


@pytest.fixture(scope="class")
def from_zero():
    with autoscaled(2, jobs=True) as cluster:
        yield cluster


class TestFromZeroWorkers:
    def test_a_job_brings_up_nodes_runs_on_them_and_lets_them_go(self, from_zero, blank, data):
        def watch():
            while not done.wait(0.5):
                training.update(placements("RayTrainWorker"))

        assert not workers_up()
        training, done = set(), threading.Event()
        threading.Thread(target=watch, daemon=True).start()
        options = ["--store", blank, "--workers", 2, "--depth", 1]
        job = submit(from_zero, "learn", data / "shapes", *options)
        done.set()
        assert job.returncode == 0, job.stdout + job.stderr
        assert "30 minutes for the autoscaler to make room for 2 GPU workers" in job.stdout
        assert [task["name"] for task in Ensemble.open(blank).tasks()] == ["shapes"]
        nodes = {node for node, gpu in training if gpu == 0}
        assert len(nodes) == 2
        assert FAKE_HEAD_NODE_ID not in nodes

        eventually(lambda: not workers_up(), 120)
        assert list(placements("GateActor")) == [(FAKE_HEAD_NODE_ID, None)]

    def test_a_server_waits_for_its_gpu_and_keeps_up_no_other_node(
        self, from_zero, learned, tmp_path
    ):
        assert not workers_up()
        verb = ("deploy", "--address", f"http://{from_zero.dashboard}")
        with served(from_zero.address, learned, tmp_path, "127.0.0.1", verb) as url:
            assert serve.status().applications["ensemble"].status == "RUNNING"
            [(node, gpu)] = placements("ServeReplica")
            assert ({node}, gpu) == (workers_up(), 0)
            assert (node, 0) in placements("GateActor")

            # A job gets a node of its own, where the server's gates do not follow it.
            assert acquire_workers(1, None, silent).gpu_share == 0.6
            assert len(workers_up()) == 2
            assert [node[-12:] in name for name in GatePool(learned).actors] == [True]
            eventually(lambda: workers_up() == {node}, 120)
            reply = requests.post(f"{url}/predict", encoded(shapes(1)[0][0]), timeout=60)
            assert reply.json()["label"] == "triangle"

    def test_more_than_the_autoscaler_can_add_is_refused(self, from_zero):
        with pytest.raises(ExpertGateError, match=r"not 3\. .* raise the autoscaler's limit"):
            acquire_workers(3, None, silent)


@pytest.mark.parametrize("version", [1, 2])
def test_where_no_gpu_can_be_had_cpu_nodes_are_brought_up(version):
    with autoscaled(version, {"CPU": 3}):
        assert acquire_workers(4, None, silent)[:3] == (4, 1, 0)
        assert len(workers_up()) == 2


@pytest.mark.parametrize("version", [1, 2])
def test_the_wait_for_a_node_has_an_end_and_a_reason(version, monkeypatch):
    monkeypatch.setenv("EXPERTGATE_WAIT_MINUTES", "0.2")
    with (
        autoscaled(version, provider="SoldOut"),
        pytest.raises(
            ExpertGateError,
            match=r"1 GPU worker in 0\.2 minutes .*(no capacity|gave no worker node)",
        ),
    ):
        acquire_workers(1, None, silent)
