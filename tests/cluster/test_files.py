"""What can be checked of cluster/ with no cloud, Docker or Kubernetes."""

import re
import shlex
from pathlib import Path
from pkgutil import resolve_name

import kubernetes_validate
import pytest
import ray
import typer
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.serve.schema import ServeDeploySchema

from orchestrator.cli.app import app
from orchestrator.cli.submit import check_submission
from orchestrator.runtime.nodes import Node
from orchestrator.runtime.workers import plan_workers
from orchestrator.serving.app import build
from orchestrator.serving.settings import ServeSettings
from orchestrator.serving.sizing import plan_replicas

ROOT = Path(__file__).parents[2]
FILES = sorted(filter(Path.is_file, (ROOT / "cluster").rglob("*")))


def read(name):
    return yaml.safe_load((ROOT / "cluster" / name).read_text())


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_no_file_opens_a_port_to_the_world_or_holds_a_secret(file):
    text = re.sub("#.*", "", file.read_text())
    assert not re.search(r"0\.0\.0\.0/0|::/0|LoadBalancer|NodePort|hostPort|hostNetwork", text)
    assert not re.search(r"SECRET|API_KEY|AUTH_TOKEN|ACCESS_KEY|kind: Secret", text)


def test_the_dockerfile_copies_all_that_the_package_is_built_from():
    lines = (ROOT / "cluster/Dockerfile").read_text().splitlines()
    copied = {part for line in lines if line.startswith("COPY") for part in line.split()[1:-1]}
    assert copied >= {"pyproject.toml", "README.md", "orchestrator", "workloads"}
    assert all((ROOT / name).exists() for name in copied)
    assert "USER ray" in lines


def test_the_kuberay_manifests_describe_one_cluster_with_a_token_and_gpus():
    spec = read("kuberay/cluster.yaml")["spec"]
    assert read("kuberay/job.yaml")["spec"]["rayClusterSpec"] == spec
    assert read("kuberay/service.yaml")["spec"]["rayClusterConfig"] == spec
    assert (spec["rayVersion"], spec["authOptions"]) == (ray.__version__, {"mode": "token"})
    [worker] = spec["workerGroupSpecs"][0]["template"]["spec"]["containers"]
    assert worker["resources"]["limits"]["nvidia.com/gpu"] == 1


@pytest.mark.parametrize("group", ["head", "worker"])
def test_the_pods_fit_the_schema_of_kubernetes(group):
    spec = read("kuberay/cluster.yaml")["spec"]
    groups = {"head": spec["headGroupSpec"], "worker": spec["workerGroupSpecs"][0]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": group}}
    kubernetes_validate.validate(pod | groups[group]["template"], "1.35", strict=True)


def test_rays_autoscaler_reads_the_manifest_as_gpu_nodes_that_start_from_zero():
    cluster = read("kuberay/cluster.yaml")
    cluster["metadata"]["namespace"] = "default"  # as kubectl fills it in
    config = _derive_autoscaling_config_from_ray_cr(cluster)
    head, gpu = (config["available_node_types"][name] for name in ("headgroup", "gpu"))
    assert not head["resources"].get("CPU")
    assert (gpu["min_workers"], gpu["max_workers"], config["idle_timeout_minutes"]) == (0, 4, 10)

    nodes = [Node(gpu["resources"]["CPU"], gpu["resources"]["GPU"])]
    assert str(plan_workers(2, None, nodes * 2)) == "2 workers with 6 CPUs and a GPU each"
    [served] = yaml.safe_load(read("kuberay/service.yaml")["spec"]["serveConfigV2"])["applications"]
    assert plan_replicas(ServeSettings.parse(served["args"]), nodes, can_grow=True) == (4, 0.6, 1)


def test_the_jobs_command_is_one_that_could_be_submitted():
    program, *arguments = shlex.split(read("kuberay/job.yaml")["spec"]["entrypoint"])
    assert program == "expertgate"
    assert check_submission(typer.Context(typer.main.get_command(app)), arguments) == {}


def test_the_services_application_takes_its_arguments():
    written = yaml.safe_load(read("kuberay/service.yaml")["spec"]["serveConfigV2"])
    [application] = ServeDeploySchema.model_validate(written).applications
    assert resolve_name(application.import_path) is build
    assert ServeSettings.parse(application.args).store.startswith("s3://")
