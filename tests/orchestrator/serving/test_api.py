"""The application on a plain server in this process, where a test can stall it at will."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
import requests
from PIL import Image

from orchestrator import Ensemble
from orchestrator.serving.http.limits import AT_ONCE
from tests.support import encoded, eventually, file_of, glyphs, shapes

IMAGE = encoded(shapes(1)[0][0])


def post(url, body=IMAGE, **options):
    return requests.post(f"{url}/predict", body, timeout=60, **options)


@pytest.mark.parametrize(
    ("kind", "room"), [("requests", 2), ("inputs", 2), ("bytes", 2 * len(IMAGE))]
)
def test_overload_is_turned_away_at_once_and_passes(start, backbone, monkeypatch, kind, room):
    monkeypatch.setitem(AT_ONCE, kind, room)
    url = start()
    with ThreadPoolExecutor(5) as pool:
        replies = as_completed([pool.submit(post, url) for _ in range(5)])
        refused = [next(replies).result() for _ in range(3)]
        assert {(r.status_code, r.headers["Retry-After"]) for r in refused} == {(429, "1")}
        assert requests.get(f"{url}/healthz", timeout=60).ok
        backbone.set()
        assert [reply.result().json()["label"] for reply in replies] == ["triangle"] * 2
    assert post(url).ok


def test_a_request_that_is_not_answered_times_out(start, backbone):
    reply = post(start(timeout=0.2))
    assert reply.status_code == 504
    assert "more than 0.2 s" in reply.json()["error"]


def test_an_upload_that_stalls_times_out(start):
    port = int(start(timeout=0.2).rpartition(":")[2])
    with socket.create_connection(("127.0.0.1", port), timeout=60) as caller:
        caller.sendall(b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n.")
        assert caller.recv(12) == b"HTTP/1.1 504"


def test_with_no_key_only_loopback_names_are_answered(start):
    url = start()
    hosts = {"localhost:8000": 200, "[::1]:1": 200, "rebound.example": 403, "[": 403}
    assert {host: post(url, headers={"Host": host}).status_code for host in hosts} == hosts


def test_an_ensemble_of_no_tasks_knows_nothing(start, watcher, store):
    Ensemble.open(store.root).rollback(0)
    watcher.refresh()
    unknown = {"known": False, "task": None, "label": None, "nearest": None}
    assert post(start()).json() == {"input": "body", **unknown, "version": 4}


def test_large_images_decode_one_at_a_time_and_small_ones_pass_them(start, experts, monkeypatch):
    large, go, decoding = encoded(Image.new("1", (7000, 7000))), threading.Event(), []
    prepare = experts.workload.prepare

    def stalled(content):
        if content == large:
            decoding.append(content)
            go.wait(60)
        return prepare(content)

    monkeypatch.setattr(experts.workload, "prepare", stalled)
    url = start(timeout=30)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(post, url, None, files=[("file", large)] * 4)
        eventually(lambda: decoding, pause=0.01)
        small = post(url)
        held = len(decoding)
        go.set()
    assert (small.status_code, held, len(waiting.result().json())) == (200, 1, 4)


@pytest.mark.parametrize(("count", "cause"), [(0, "no input"), (2, "several inputs")])
def test_a_body_must_hold_one_sample(start, experts, monkeypatch, count, cause):
    inputs = experts.workload.inputs
    monkeypatch.setattr(experts.workload, "inputs", lambda data: iter([*inputs(data)] * count))
    reply = post(start(timeout=10))
    assert (reply.status_code, cause in reply.json()["error"]) == (400, True)


def test_a_damaged_gate_fails_only_its_own_inputs_and_health_says_so(start, store):
    file = file_of(store.root, store.snapshot().task("digits"), "gate")
    file.write_bytes(b"damaged")
    url, seven = start(), encoded(glyphs("7", 1)[0][0])
    assert post(url, seven).status_code == 503
    assert post(url, None, files=[("file", seven), ("file", b"junk")]).status_code == 503
    bad, good = post(url, None, files=[("file", seven), ("file", IMAGE)]).json()
    assert (file.name in bad["error"], good["label"]) == (True, "triangle")
    health = requests.get(f"{url}/healthz", timeout=60).json()
    assert (health["status"], file.name in health["problem"]) == ("degraded", True)


def test_an_unexpected_failure_is_json_too_and_reveals_nothing(start, experts, monkeypatch):
    url, encode = start(), experts.workload.encode
    monkeypatch.setattr(experts.workload, "encode", lambda batch: {}["a secret"])
    reply = post(url)
    assert (reply.status_code, reply.json()["code"]) == (500, "internal_error")
    assert "secret" not in reply.text
    monkeypatch.setattr(experts.workload, "encode", encode)
    assert post(url).ok


def test_a_query_sets_the_number_of_answers_and_the_reject_rate(start):
    url = start()
    record = post(url, params={"top_k": 3, "reject_rate": 0}).json()
    assert (len(record["top"]), record["top"][0]["label"]) == (3, record["label"])
    assert 0 <= record["novelty"] <= 1
    strange = encoded(Image.new("RGB", (48, 48), "red"))
    known = [post(url, strange, params={"reject_rate": f}).json()["known"] for f in (0, 0.01)]
    assert known == [True, False]
    for wrong in ({"top_k": 21}, {"reject_rate": 3}, {"reject_rate": 0.1, "reject": False}):
        assert post(url, params=wrong).json()["code"] == "invalid_option"


def test_health_names_the_pinned_version(start, store, watcher):
    store.pin(2)
    watcher.refresh()
    health = requests.get(f"{start()}/healthz", timeout=60).json()
    assert health == {"status": "ok", "version": 2, "stale": False, "pinned": 2}
