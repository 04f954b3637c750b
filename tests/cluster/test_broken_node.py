"""A head that has a job's code, and a GPU node that cannot get it."""

import shutil

import pytest
import ray
from ray.experimental import internal_kv

from orchestrator import ExpertGateError
from orchestrator.data.shared_storage import check_shared
from orchestrator.gating.actors import GatePool
from orchestrator.runtime.cluster import connected
from orchestrator.runtime.launcher import private_ray
from orchestrator.store.store import Store

pytestmark = [pytest.mark.ray, pytest.mark.multinode]

CODE = "gcs://_ray_pkg_0123456789abcdef.zip"


@pytest.fixture(scope="module")
def in_the_job(tmp_path_factory):
    """Calls a function on the head, in the job's environment."""

    class Driver:
        def call(self, function):
            return function()

    folder = tmp_path_factory.mktemp("job")
    (folder / "code").mkdir()
    (folder / "code" / "note").write_text("so that there is something to unpack")
    shutil.make_archive(folder / "code", "zip", folder / "code")
    with private_ray() as cluster, connected(cluster.address):
        internal_kv._internal_kv_put(CODE, (folder / "code.zip").read_bytes())
        driver = ray.remote(Driver).options(runtime_env={"working_dir": CODE}).remote()
        ray.get(driver.call.remote(int))
        internal_kv._internal_kv_del(CODE)
        cluster.add_node(cpus=1, gpus=1)
        yield lambda function: ray.get(driver.call.remote(function))


def test_a_new_job_is_refused_with_the_cause(in_the_job, learned):
    with pytest.raises(ExpertGateError, match=r"cannot run this job .*Failed to download"):
        in_the_job(lambda: check_shared(Store(learned)))


def test_the_gates_move_to_a_node_that_works(in_the_job, learned):
    def before_and_after():
        pool = GatePool(learned)
        before = list(pool.actors)
        pool.load(Store(learned).snapshot().version)
        return before, list(pool.actors)

    [before], [after] = in_the_job(before_and_after)
    nodes = {"GPU" in node["Resources"]: node["NodeID"][-12:] for node in ray.nodes()}
    assert nodes[True] in before
    assert nodes[False] in after
