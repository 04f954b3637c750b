"""Two customers with the same classes under different names, on one server."""

import re
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

from orchestrator import Ensemble
from orchestrator.serving.http.limits import AT_ONCE
from orchestrator.serving.unknown_rates import MAX_NAMESPACES, MAX_TASKS, UnknownRates
from orchestrator.store.store import Store
from tests.orchestrator.serving.in_process import server_of
from tests.support import (
    KEY,
    eventually,
    file_of,
    files_of,
    glyphs,
    learn_here,
    scrape,
    shapes,
    stars,
    stripes,
)
from workloads.pictures import to_base64

IMAGES = files_of(shapes(3, seed=5) + stripes(2, seed=5) + glyphs("7", 2))


def learn_customer(root, name, namespace):
    """`name` is in all of its class names, and in the name of one task."""
    for task, pairs in {"shapes": shapes(20), f"{name}-stripes": stripes(12)}.items():
        renamed = [(image, f"{name}-{label}") for image, label in pairs]
        learn_here(root, task, renamed, depth=0, namespace=namespace)


@pytest.fixture(scope="module")
def customers(blank_original, tmp_path_factory):
    root = shutil.copytree(blank_original, tmp_path_factory.mktemp("customers") / "store")
    for name in ("zenith", "acme"):
        learn_customer(root, name, name)
    for _ in range(3):  # so that its version number would show too
        Ensemble.open(root, namespace="zenith").unpin()
    return root


@pytest.fixture
def root(customers, tmp_path):
    return shutil.copytree(customers, tmp_path / "store")


@pytest.fixture
def keys(root):
    return {name: Ensemble.open(root).keys.add(name)["key"] for name in ("acme", "zenith")}


def test_each_namespace_learns_and_answers_exactly_as_it_would_alone(customers, blank):
    learn_customer(blank, "acme", "default")
    alone, shared = Ensemble.open(blank), Ensemble.open(customers, namespace="acme")
    assert shared.tasks() == alone.tasks()
    assert shared.predict(IMAGES, top_k=5) == alone.predict(IMAGES, top_k=5)
    assert Ensemble.open(customers).tasks() == []


def test_one_batch_answers_both_namespaces(root, keys, monkeypatch):
    with server_of(root) as server, ThreadPoolExecutor(9) as pool:
        workload, sizes = server.service.watcher.predictor().workload, []
        encode, queued = workload.encode, server.service.batcher._queue._queues

        def held(batch):
            eventually(
                lambda: sizes or len(batch) + sum(map(len, [*queued.values()])) == 8, pause=0.02
            )
            sizes.append(len(batch))
            return encode(batch)

        monkeypatch.setattr(workload, "encode", held)
        names = [*keys] * 4
        replies = pool.map(lambda name: server.send(IMAGES[:1], keys[name])[0].json(), names)
        assert [reply["label"] for reply in replies] == [f"{name}-triangle" for name in names]
    assert len(sizes) <= 2


def walk(server, key, other_id):
    """Call every route in the application, rightly and wrongly, and give all that comes back."""
    infer = {
        "inputs": [
            {"name": "input", "datatype": "BYTES", "shape": [1], "data": [to_base64(IMAGES[0])]}
        ]
    }
    paths = server.call("GET", "/openapi.json", key).json()["paths"]
    routes = [(method.upper(), path) for path, methods in paths.items() for method in methods]
    routes += [("GET", path) for path in ("/", "/review", "/docs", "/openapi.json", "/absent")]
    bodies = {
        "infer": {"json": infer},
        "reviews": {"json": {"inputs": [other_id], "discard": True}},
    }
    seen = {}
    for method, path in routes:
        body = bodies.get(path.rpartition("/")[2], {"data": IMAGES[0]}) if method == "POST" else {}
        for version in (2, 5) if "{version}" in path else (2,):
            route = path.format(model="ensemble", version=version, id=other_id)
            for query in (
                "",
                "?namespace=zenith",
                "?namespace=nobody",
                "?task=zenith-stripes",
                "?top_k=20",
            ):
                reply = server.call(method, route + query, key, **body)
                text = re.sub(r"\d{4}-[\d:T+-]+", "TIME", reply.text)
                seen[method, route, query] = (
                    reply.status_code,
                    reply.headers.get("Ensemble-Version"),
                    text,
                )
                server.send([])
    return seen


def test_a_key_finds_no_trace_of_another_namespace_on_any_route(
    root, keys, blank_original, tmp_path
):
    lonely = shutil.copytree(blank_original, tmp_path / "lonely")
    learn_customer(lonely, "acme", "acme")
    lonely_key = Ensemble.open(lonely).keys.add("acme")["key"]

    with server_of(root, key=KEY, inbox=str(tmp_path / "inbox")) as server:
        server.send(files_of(stars(8)), keys["zenith"])
        theirs = server.call("GET", "/inbox", keys["zenith"]).json()
        other_id = theirs["inputs"][0]["id"]
        # The other has a damaged file and a version that cannot be served, too.
        task = learn_here(root, "letters", glyphs("KW", 6), depth=0, namespace="zenith")
        file_of(root, task).unlink()
        file_of(root, Store(root, "zenith").snapshot().task("shapes")).unlink()
        (watcher := server.service.watcher).refresh()
        watcher.damage.check(watcher.snapshots.values())
        health = server.call("GET", "/healthz", KEY).json()
        assert (health["status"], health["stale"], "'zenith'" in health["problem"]) == (
            "degraded",
            True,
            True,
        )

        beside = walk(server, keys["acme"], other_id)
        assert server.call("GET", "/inbox", keys["zenith"]).json() == theirs
        keyless = walk_without_a_key(server, beside)
    with server_of(lonely, inbox=str(tmp_path / "lonely-inbox")) as server:
        assert walk(server, lonely_key, other_id) == beside
        assert walk_without_a_key(server, beside) == keyless
    assert beside["POST", "/predict", ""][:2] == (200, "2")
    assert (
        beside["GET", "/tasks", "?namespace=zenith"] == beside["GET", "/tasks", "?namespace=nobody"]
    )
    assert {route for route, (status, _) in keyless.items() if status != 401} == {
        *("/", "/review", "/docs", "/absent", "/healthz"),
        *("/v2/health/live", "/v2/health/ready", "/v2/models/ensemble/ready"),
    }


def walk_without_a_key(server, routes):
    replies = {route: server.call(method, route) for method, route, _ in routes}
    return {route: (reply.status_code, reply.text) for route, reply in replies.items()}


def test_the_operator_names_a_namespace_in_the_query(root, keys):
    with server_of(root, key=KEY, namespace="zenith") as server:

        def ask(query):
            return server.call("POST", f"/predict{query}", KEY, data=IMAGES[0])

        assert ask("").json()["label"] == "zenith-triangle"
        assert ask("?namespace=acme").json()["label"] == "acme-triangle"
        assert ask("?namespace=default").json()["nearest"] is None
        wrong = ["?namespace=acmee", "?namespace=../x", "?namespace=acme&namespace=zenith"]
        assert [ask(query).status_code for query in wrong] == [404, 400, 400]
        assert server.call("GET", "/namespaces", KEY).json() == ["zenith", "acme", "default"]


def test_a_first_key_never_passes_for_the_operator(root):
    with server_of(root) as server:
        key = Ensemble.open(root).keys.add("acme")["key"]
        assert [server.call("GET", "/tasks", each).status_code for each in (None, key)] == [
            200,
            401,
        ]
        server.service.access.keys.refresh()
        assert [server.call("GET", "/tasks", each).status_code for each in (None, key)] == [
            401,
            200,
        ]


def test_a_pin_or_a_damaged_gate_holds_up_one_namespace_only(root, keys):
    acme, zenith = (Ensemble.open(root, namespace=name) for name in keys)
    file_of(root, Store(root, "zenith").snapshot().task("shapes"), "gate").unlink()
    with server_of(root) as server:
        statuses = [server.send(IMAGES[:1], key)[0].status_code for key in keys.values()]
        assert statuses == [200, 503]
        acme.pin(2)
        for each in (acme, zenith):
            each.remove("shapes")
        server.service.watcher.refresh()
        assert [len(server.call("GET", "/tasks", key).json()) for key in keys.values()] == [2, 1]


def test_a_flood_from_one_key_leaves_room_for_another(root, keys, monkeypatch):
    monkeypatch.setitem(AT_ONCE, "requests", 4)
    with server_of(root) as server, ThreadPoolExecutor(9) as pool:
        workload, go = server.service.watcher.predictor().workload, threading.Event()
        encode = workload.encode
        monkeypatch.setattr(workload, "encode", lambda batch: go.wait(60) and encode(batch))
        flood = as_completed(
            [pool.submit(server.send, IMAGES[:1], keys["zenith"]) for _ in range(8)]
        )
        assert [next(flood).result()[0].status_code for _ in range(4)] == [429] * 4
        other = pool.submit(server.send, IMAGES[:1], keys["acme"])
        eventually(lambda: other.done() or len(server.service.capacity._held) == 2, pause=0.02)
        go.set()
        assert other.result()[0].json()["label"] == "acme-triangle"


def test_metrics_give_the_unknown_rate_by_namespace_and_nearest_task(root, keys):
    with server_of(root, key=KEY) as server:
        own = [each.json() for each in server.send(IMAGES[:3], keys["acme"])]
        other = [each.json() for each in server.send(files_of(glyphs("K", 4)), keys["zenith"])]
        metrics = scrape(server.url)
    assert [record["known"] for record in own + other] == [True] * 3 + [False] * 4
    assert metrics["namespace_unknown_ratio"] == {("acme",): 0, ("zenith",): 1}
    nearest = Counter(("zenith", record["nearest"]["task"]) for record in other)
    assert metrics["nearest_unknown_inputs"] == {("acme", "shapes"): 0, **nearest}
    assert metrics["unknown_ratio"][()] == pytest.approx(4 / 7)


def test_the_number_of_series_is_bounded():
    rates = UnknownRates()
    for number in range(2 * MAX_NAMESPACES):
        rates.add(f"n{number}", "known", "task")
        rates.add("busy", "unknown" if number % 100 == 7 else "known", f"t{number % 100}")
    text = rates.render().decode()
    assert text.count("\nexpertgate_namespace_unknown_ratio{") == MAX_NAMESPACES
    assert text.count('nearest_unknown_ratio{namespace="busy"') == MAX_TASKS
    assert 'nearest_unknown_ratio{namespace="busy",task="t7"} 1.0' in text
