import shutil

import pytest

from orchestrator import Ensemble
from tests.support import learn_here
from workloads.text.demo import write_demo


@pytest.fixture(scope="package")
def demo(tmp_path_factory):
    return write_demo(tmp_path_factory.mktemp("texts"))


@pytest.fixture(scope="package")
def blank_original(tmp_path_factory, demo):
    root = tmp_path_factory.mktemp("blank") / "store"
    return Ensemble.create(root, workload="text", max_tokens=32, **demo.settings).path


@pytest.fixture(scope="package")
def learned(blank_original, demo, tmp_path_factory):
    root = shutil.copytree(blank_original, tmp_path_factory.mktemp("learned") / "store")
    for name, depth in [("shop", 0), ("home", 1)]:
        learn_here(root, name, demo.tasks[name], depth=depth)
    return root
