"""The commands that Ray's launcher makes of aws.yaml, set beside what the Dockerfile provides."""

import json
import re
import shlex
from collections import defaultdict
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.commands import get_or_create_head_node
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.autoscaler.node_provider import NodeProvider
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.autoscaler.v2.instance_manager.ray_installer import RayInstaller
from ray.core.generated.instance_manager_pb2 import Instance
from ray.scripts.scripts import cli as ray_commands

CLUSTER = Path(__file__).parents[2] / "cluster"
DOCKERFILE = (CLUSTER / "Dockerfile").read_text()
IMAGE_ENV = [word for line in re.findall("^ENV (.*)", DOCKERFILE, re.M) for word in line.split()]
HOME = "/home/ray"


class Cloud(NodeProvider):
    """Stands for EC2: it only keeps its nodes' tags."""

    def __init__(self):
        super().__init__({}, "expert-gate")
        self.tags = defaultdict(dict)

    def create_node(self, node_config, tags, count):
        self.tags["head"] = dict(tags)

    def non_terminated_nodes(self, wanted):
        return [node for node, tags in self.tags.items() if wanted.items() <= tags.items()]

    def is_terminated(self, node):
        return False

    def node_tags(self, node):
        return dict(self.tags[node])

    def set_node_tags(self, node, tags):
        self.tags[node] |= tags

    def internal_ip(self, node):
        return f"{node}.invalid"


class Host:
    """Records commands in place of running them, and answers as a GPU host with the image would."""

    DEVNULL = None

    def __init__(self):
        self.commands = []

    def check_call(self, command, **_):
        self.commands.append(command)
        if command[0] == "rsync" and command[-1].endswith("ray_bootstrap_config.yaml"):
            self.bootstrap_config = json.loads(Path(command[-2]).read_text())

    def check_output(self, command):
        self.commands.append(command)
        replies = {
            "command -v docker": "/usr/bin/docker",
            ".Config.Env": json.dumps(IMAGE_ENV),
            "printenv HOME": HOME,  # which Docker takes from the image's user
            ".Runtimes": "nvidia-container-runtime",
            "/proc/meminfo": "MemAvailable: 30000000 kB",
        }
        return next((text for asked, text in replies.items() if asked in command[-1]), "").encode()

    def find(self, pattern):
        """The words of the one remote command that matches, from there on."""
        [found] = filter(None, (re.search(pattern, command[-1]) for command in self.commands))
        return found[0].split()


@pytest.fixture(scope="module")
def config():
    config = prepare_config(yaml.safe_load((CLUSTER / "aws.yaml").read_text()))
    validate_config(config)  # against Ray's published schema
    return config


@pytest.fixture(scope="module")
def head(config):
    get_or_create_head_node(
        config, "aws.yaml", False, False, True, None, _provider=Cloud(), _runner=(host := Host())
    )
    return host


@pytest.fixture(scope="module")
def worker(head):
    """As the head's autoscaler sets one up, from the config that the launcher has sent it."""
    config = AutoscalingConfig(head.bootstrap_config, skip_content_hash=True)
    installer = RayInstaller(Cloud(), config, host := Host())
    installer.install_ray(Instance(instance_type="gpu", cloud_instance_id="gpu"), "head.invalid")
    return host


@pytest.mark.parametrize("node", ["head", "worker"])
def test_the_token_is_mounted_where_the_images_user_looks_for_it(node, request):
    run = request.getfixturevalue(node).find("docker run .* bash")
    assert run[run.index("-v") + 1].endswith(f":{HOME}/.ray/auth_token")
    assert "useradd --create-home --uid 1000 ray" in DOCKERFILE


def test_a_worker_sees_its_gpu(worker):
    run = worker.find("docker run .* bash")
    assert "--runtime=nvidia" in run
    assert "--gpus" not in run  # so only the image can ask for them
    assert {"NVIDIA_VISIBLE_DEVICES=all", "LD_LIBRARY_PATH=/usr/local/nvidia/lib64"} < {*IMAGE_ENV}


def test_the_image_has_the_programs_that_the_head_sets_up_workers_with(worker):
    packages = {"ssh": "openssh-client", "rsync": "rsync"}
    installed = re.search("apt-get install (.*)", DOCKERFILE)[1].split()
    assert {packages[command[0]] for command in worker.commands} <= set(installed)


@pytest.mark.parametrize(("node", "cpus", "gpus"), [("head", 0, 0), ("worker", 8, 1)])
def test_each_node_starts_ray_with_its_resources_and_installs_nothing(node, cpus, gpus, request):
    host = request.getfixturevalue(node)
    _, name, *arguments = host.find(r"ray start [^)]*")
    ray_commands.commands[name].make_context(name, shlex.split(" ".join(arguments)))  # only parses
    [script] = (command[-1] for command in host.commands if "ray start" in command[-1])
    resources = dict(re.findall(r'"([CG]PU)":(\d+)', script))
    assert (int(resources["CPU"]), int(resources.get("GPU", 0))) == (cpus, gpus)
    assert "RAY_AUTH_MODE=token" in script
    assert not any("pip install" in command[-1] for command in host.commands)


def test_no_node_is_reachable_from_outside(config):
    assert config["provider"]["use_internal_ips"]
    kinds = config["available_node_types"].values()
    assert all(kind["node_config"]["SecurityGroupIds"] for kind in kinds)
