import os
import shutil
import uuid

import pytest
import torch
from hypothesis import settings

from orchestrator import Ensemble
from orchestrator.cli.main import main
from orchestrator.runtime.launcher import private_ray
from tests.seaweed import BUCKET, seaweed
from tests.support import glyphs, learn_here, program, shapes, stripes, write_folders

settings.register_profile("quick", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    """With a process for each core, OpenMP's idle threads must not spin on the others' cores."""
    if config.getoption("numprocesses", None):
        os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE")


def pytest_addoption(parser):
    parser.addoption("--weights", help="The default backbone's file. The gpu tests need no other.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session", autouse=True)
def clean_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in (
            "RAY_ADDRESS",
            "EXPERTGATE_STORE",
            "EXPERTGATE_API_KEY",
            "EXPERTGATE_NAMESPACE",
        ):
            patch.delenv(name, raising=False)
        patch.setenv("EXPERTGATE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def blank_original(tmp_path_factory, pytestconfig):
    root = tmp_path_factory.mktemp("blank") / "store"
    if weights := pytestconfig.getoption("weights"):
        return Ensemble.create(root, weights=weights, image_size=56).path
    return Ensemble.create(root, backbone="resnet18.a1_in1k", image_size=48).path


@pytest.fixture
def blank(blank_original, tmp_path):
    """A store with no tasks, for one test to change."""
    return shutil.copytree(blank_original, tmp_path / "store")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Three tasks, as class folders with train and test splits."""
    root = tmp_path_factory.mktemp("data")
    for split, each, seed in [("train", 30, 0), ("test", 8, 1)]:
        write_folders(root / "shapes" / split, shapes(each, seed))
        write_folders(root / "stripes" / split, stripes(each, seed))
        write_folders(root / "digits" / split, glyphs("017", each, seed))
    return root


@pytest.fixture(scope="session")
def learned(blank_original, data, tmp_path_factory):
    """A store of those three tasks, shared by tests that only read it."""
    root = shutil.copytree(blank_original, tmp_path_factory.mktemp("learned") / "store")
    for name, depth in [("shapes", 0), ("stripes", 0), ("digits", 2)]:
        learn_here(root, name, data / name, depth=depth)
    return root


@pytest.fixture
def learned_copy(learned, tmp_path):
    return shutil.copytree(learned, tmp_path / "store")


@pytest.fixture(scope="session")
def cluster():
    """The address of the one Ray that tests share."""
    with private_ray() as ray:
        yield ray.address


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with (
        seaweed(tmp_path_factory.mktemp("s3")) as environment,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in environment.items():
            patch.setenv(name, value)
        yield


@pytest.fixture
def prefix(s3):
    """An empty place on a real S3 server."""
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """The command in this process, giving its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def call(*arguments):
        monkeypatch.setattr("sys.argv", ["expertgate", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def page():
    """A real browser's page, on which no script may fail."""
    from playwright.sync_api import expect, sync_playwright  # the gpu tests run without it

    errors = []
    expect.set_options(timeout=60_000)
    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=program("chromium")) as browser,
    ):
        page = browser.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: dialog.accept())
        yield page
    assert not errors
