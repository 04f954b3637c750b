"""Ways to look at a cluster of several nodes from outside the product."""

import os
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import ray
import yaml
from ray import serve
from ray.core.generated.gcs_pb2 import ActorTableData

from orchestrator.runtime.cluster import connected
from orchestrator.runtime.launcher import ENVIRONMENT
from orchestrator.serving.server import claimed_port
from tests.support import eventually, run

CONFIG = Path(__file__).parents[2] / "cluster" / "serve.yaml"
BIN = Path(sys.executable).parent
JOB_PATH = f"{BIN}{os.pathsep}{os.environ['PATH']}"


def submit(cluster, *command, flags=(), **options):
    return run(
        "submit", "--address", f"http://{cluster.dashboard}", *flags, "--", *command, **options
    )


def descendants(title):
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            found += [process] if title in " ".join(process.cmdline()) else []
    return found


def placements(class_name):
    """Each live actor of a class, as (its node's id, the GPU that Ray gave it or None)."""
    table = ray._private.state.state._connect_and_get_accessor().get_actor_table(None, "ALIVE")
    found = []
    for actor in map(ActorTableData.FromString, table):
        if class_name in actor.class_name:
            gpus = [each for each in actor.resource_mapping if each.name.startswith("GPU")]
            found += [
                (actor.address.node_id.hex(), gpus[0].resource_ids[0].index if gpus else None)
            ]
    return Counter(found)


@contextmanager
def served(cluster, store, folder, host, verb=("run", "--non-blocking")):
    """The shipped file, with only its store and its address changed."""
    config, file = yaml.safe_load(CONFIG.read_text()), folder / "serve.yaml"
    config["applications"][0]["args"]["store"] = str(store)
    command = [BIN / "serve", *verb, file]
    environment = os.environ | ENVIRONMENT | {"RAY_ADDRESS": cluster}
    with connected(cluster), claimed_port("127.0.0.1", 0) as port:
        config["http_options"] |= {"host": host, "port": port}
        file.write_text(yaml.safe_dump(config))
        try:
            subprocess.run(command, env=environment, check=True, capture_output=True, timeout=300)
            eventually(lambda: application().status in ("RUNNING", "DEPLOY_FAILED"))
            yield f"http://127.0.0.1:{port}"
        finally:
            serve.shutdown()


def application():
    return serve.status().applications["ensemble"]
