import io
import logging
import socket
from contextlib import suppress
from functools import partial

import pytest
import ray
import requests

from orchestrator import Ensemble, ExpertGateError
from orchestrator.gating.actors import GatePool
from orchestrator.runtime.cluster import connected
from orchestrator.serving.server import claimed_cluster, claimed_port
from orchestrator.store.records import Change
from orchestrator.store.store import Store
from tests.support import (
    encoded,
    eventually,
    file_of,
    glyphs,
    learn_here,
    scrape,
    shapes,
    steady_load,
    stripes,
)


def test_another_host_is_refused_without_a_key(learned):
    with pytest.raises(ExpertGateError, match="Set EXPERTGATE_API_KEY"):
        Ensemble.open(learned).serve("0.0.0.0").__enter__()


def test_a_port_in_use_is_refused(learned):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        server = Ensemble.open(learned).serve(port=taken.getsockname()[1])
        with pytest.raises(ExpertGateError, match="another `port`"):
            server.__enter__()


def test_a_port_is_refused_to_a_second_server_before_the_first_listens():
    with claimed_port("127.0.0.1", 0) as port, pytest.raises(ExpertGateError, match="`port`"):
        claimed_port("127.0.0.1", port).__enter__()
    with claimed_port("127.0.0.1", port) as again:
        assert again == port


@pytest.mark.ray
def test_a_cluster_is_refused_to_a_second_server_before_the_first_is_up(learned, cluster):
    with connected(cluster), claimed_cluster(), pytest.raises(ExpertGateError, match="already"):
        Ensemble.open(learned).serve(port=0).__enter__()


def versions(url):
    """That each replica serves."""
    return list(scrape(url)["version"].values())


def kill_replicas():
    for actor in ray.util.list_named_actors(all_namespaces=True):
        if actor["name"].startswith("SERVE_REPLICA"):
            ray.kill(ray.get_actor(**actor))


@pytest.mark.ray
@pytest.mark.system
def test_under_load_the_ensemble_changes_and_loses_a_gate_actor_with_no_wrong_answer(
    learned_copy, cluster
):
    images = [encoded(image) for image, _ in shapes(1) + stripes(1) + glyphs("7W", 1)]
    ensemble = Ensemble.open(learned_copy, address=cluster)

    def wait_for_the_latest():
        eventually(lambda: versions(url) == [ensemble.version] * 2)
        eventually(lambda: replies[-1][1].json()["version"] == ensemble.version)

    with (
        ensemble.serve(port=0, replicas=2, timeout=300) as url,
        steady_load(url, images, clients=3, pause=0.3) as replies,
    ):
        ensemble.learn({"letters": glyphs("KW", 15)}, depth=0)
        wait_for_the_latest()
        ray.kill(*GatePool(ensemble.path).actors.values())
        ensemble.remove("stripes")
        wait_for_the_latest()
        ensemble.rollback(3)
        wait_for_the_latest()
        routed = sum(reply.ok for _, reply in replies)
        eventually(lambda: sum(scrape(url)["routes_total"].values()) >= routed)

    assert {reply.status_code for _, reply in replies} == {200}
    expected = {
        version: Ensemble.open(learned_copy, at=version).predict(images, reject=False)
        for version in (3, 4, 5, 6)
    }
    assert {reply.json()["version"] for _, reply in replies} == expected.keys()
    for index, reply in replies:
        given = reply.json()
        right = expected[given["version"]][index]
        assert (given["task"], given["label"]) == (right["task"], right["label"])


@pytest.mark.ray
@pytest.mark.system
def test_a_lone_replica_listens_again_after_it_is_killed(learned, cluster):
    def replicas():
        with suppress(requests.ConnectionError):
            return set(scrape(url)["version"])
        return set()

    with Ensemble.open(learned, address=cluster).serve(port=0) as url:
        assert not ray.serve.status().proxies
        before = replicas()
        kill_replicas()
        eventually(lambda: replicas() - before)
        reply = requests.post(f"{url}/predict", encoded(shapes(1)[0][0]), timeout=60)
        assert reply.json()["label"] == "triangle"


@pytest.mark.ray
@pytest.mark.system
def test_a_killed_replica_comes_back_at_the_sound_version_and_load_adds_another(
    learned_copy, cluster
):
    def health():
        reply = requests.get(f"{url}/healthz", timeout=300)
        return reply.json() if reply.ok else {}

    image = encoded(shapes(1)[0][0])
    task = learn_here(learned_copy, "letters", glyphs("KW", 6), depth=0)
    ensemble = Ensemble.open(learned_copy)
    ensemble.remove("letters")
    file_of(learned_copy, task).write_bytes(b"damaged")
    with connected(cluster), ensemble.serve(port=0, max_replicas=2, timeout=300) as url:
        store = Store(learned_copy)  # `rollback` itself would see the damage
        store.log.catch_up()
        store.log.append(store.log.head, Change(action="rollback", base=4))
        eventually(lambda: health()["stale"])
        assert "checksum" in health()["problem"]

        before = scrape(url)["version"].keys()
        kill_replicas()
        eventually(health)
        assert (health()["version"], health()["stale"]) == (5, True)
        eventually(lambda: not scrape(url)["version"].keys() & before)

        with steady_load(url, [image], clients=48, pause=0) as replies:
            eventually(lambda: versions(url) == [5, 5])
        assert {reply.json()["label"] for _, reply in replies} == {"triangle"}


@pytest.mark.ray
@pytest.mark.system
def test_serve_takes_a_version_and_passes_on_its_replicas_log(learned, cluster, request):
    logger, handler = logging.getLogger("orchestrator"), logging.StreamHandler(log := io.StringIO())
    request.addfinalizer(partial(logger.setLevel, logger.level))
    request.addfinalizer(partial(logger.removeHandler, handler))
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    with Ensemble.open(learned, address=cluster).serve(port=0, at=1) as url:
        reply = requests.post(f"{url}/predict", encoded(shapes(1)[0][0]), timeout=300)
        eventually(lambda: "The experts stage took" in log.getvalue())
    assert (reply.json()["version"], reply.json()["gate"]) == (1, {"shapes": 1})
