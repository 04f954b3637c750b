from pathlib import Path
from pkgutil import resolve_name
from typing import get_type_hints

import pytest
import requests
import yaml
from ray.serve.schema import ServeDeploySchema

from orchestrator.runtime.launcher import private_ray
from tests.cluster.support import CONFIG, application, served
from tests.support import encoded, eventually, shapes


def test_the_config_names_a_builder_that_takes_its_arguments():
    """Serve's schema accepts misspelt keys, and import paths that lead nowhere."""
    written = yaml.safe_load(CONFIG.read_text())
    config = ServeDeploySchema.model_validate(written)
    [application] = config.applications
    assert written.keys() <= ServeDeploySchema.model_fields.keys()
    assert written["applications"][0].keys() <= type(application).model_fields.keys()
    settings = get_type_hints(resolve_name(application.import_path))["settings"]
    assert Path(settings.model_validate(application.args).store).is_absolute()
    assert config.http_options.host == "127.0.0.1"


def label_of_a_triangle(url):
    eventually(lambda: requests.get(f"{url}/healthz", timeout=60).ok)
    return requests.post(f"{url}/predict", encoded(shapes(1)[0][0]), timeout=60).json()["label"]


@pytest.mark.ray
@pytest.mark.system
def test_serve_run_serves_from_the_config(cluster, learned, tmp_path):
    with served(cluster, learned, tmp_path, "127.0.0.1") as url:
        assert label_of_a_triangle(url) == "triangle"


@pytest.mark.ray
@pytest.mark.system
def test_serve_deploy_serves_from_the_config(learned, tmp_path):
    with private_ray(jobs=True) as cluster:
        verb = ("deploy", "--address", f"http://{cluster.dashboard}")
        with served(cluster.address, learned, tmp_path, "127.0.0.1", verb) as url:
            assert label_of_a_triangle(url) == "triangle"


@pytest.mark.ray
@pytest.mark.system
def test_a_config_that_names_another_host_is_refused_without_a_key(cluster, learned, tmp_path):
    # The system reads 127.1 as loopback and the product does not, so no port is really opened.
    with served(cluster, learned, tmp_path, "127.1") as url:
        assert "Set EXPERTGATE_API_KEY" in application().deployments["ensemble"].message
        assert not requests.get(f"{url}/tasks", timeout=120).ok
