"""What can be checked of cluster/ with no cloud, Docker or Kubernetes."""

import json
import re
import shlex
from importlib import resources
from pathlib import Path
from pkgutil import resolve_name

import jsonschema
import pytest
import ray
import typer
import yaml
from ray.scripts.scripts import cli as ray_commands
from ray.serve.schema import ServeDeploySchema

from orchestrator.cli.app import app
from orchestrator.cli.submit import check_submission
from orchestrator.serving.app import build
from orchestrator.serving.settings import ServeSettings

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


def test_the_launcher_file_fits_rays_schema_and_commands():
    config = read("aws.yaml")
    schema = json.loads((resources.files("ray.autoscaler") / "ray-schema.json").read_text())
    jsonschema.validate(config, schema)
    for line in config["head_start_ray_commands"] + config["worker_start_ray_commands"]:
        name, *arguments = shlex.split(line.partition("ray ")[2])
        ray_commands.commands[name].make_context(name, arguments)  # only parses them
    assert config["provider"]["use_internal_ips"]
    kinds = config["available_node_types"]
    assert all(kind["node_config"]["SecurityGroupIds"] for kind in kinds.values())
    assert kinds["gpu"]["resources"]["GPU"] == 1


def test_the_kuberay_manifests_describe_one_cluster_with_a_token_and_gpus():
    spec = read("kuberay/cluster.yaml")["spec"]
    assert read("kuberay/job.yaml")["spec"]["rayClusterSpec"] == spec
    assert read("kuberay/service.yaml")["spec"]["rayClusterConfig"] == spec
    assert (spec["rayVersion"], spec["authOptions"]) == (ray.__version__, {"mode": "token"})
    [worker] = spec["workerGroupSpecs"][0]["template"]["spec"]["containers"]
    assert worker["resources"]["limits"]["nvidia.com/gpu"] == 1


def test_the_jobs_command_is_one_that_could_be_submitted():
    program, *arguments = shlex.split(read("kuberay/job.yaml")["spec"]["entrypoint"])
    assert program == "expertgate"
    assert check_submission(typer.Context(typer.main.get_command(app)), arguments) == {}


def test_the_services_application_takes_its_arguments():
    written = yaml.safe_load(read("kuberay/service.yaml")["spec"]["serveConfigV2"])
    [application] = ServeDeploySchema.model_validate(written).applications
    assert resolve_name(application.import_path) is build
    assert ServeSettings.parse(application.args).store.startswith("s3://")
