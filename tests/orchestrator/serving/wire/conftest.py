import shutil

import pytest
import requests

from orchestrator import Ensemble
from tests.support import KEY, MARKUP, glyphs, learn_here


@pytest.fixture(scope="package")
def served(learned, tmp_path_factory):
    """Version 4 of a store that has moved on."""
    root = shutil.copytree(learned, tmp_path_factory.mktemp("served") / "store")
    pairs = [(image, f"<b>{label}é</b>") for image, label in glyphs("KW", 20)]
    learn_here(root, MARKUP, pairs, depth=0)
    Ensemble.open(root).remove("shapes")
    return Ensemble.open(root, at=4)


@pytest.fixture(
    scope="package",
    params=[1, pytest.param(2, marks=pytest.mark.system)],
    ids=["direct", "through the proxy"],
)
def url(served, cluster, request):
    ensemble = Ensemble.open(served.path, at=4, address=cluster, gate_actors=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EXPERTGATE_API_KEY", KEY)
        with ensemble.serve(port=0, max_replicas=request.param) as url:
            yield url


@pytest.fixture
def call(url):
    def send(method, route, headers=None, **body):
        headers = {"Authorization": f"Bearer {KEY}"} | (headers or {})
        return requests.request(method, url + route, headers=headers, timeout=120, **body)

    return send


@pytest.fixture
def post(call):
    return lambda **body: call("POST", "/predict", **body)
