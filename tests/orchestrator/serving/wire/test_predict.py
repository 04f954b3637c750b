import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ray
import requests
from PIL import Image

from orchestrator.serving.http.limits import MAX_BODY_BYTES, MAX_INPUTS
from tests.support import KEY, encoded, glyphs, scrape, shapes, stripes

pytestmark = pytest.mark.ray

TRIANGLE = encoded(shapes(1)[0][0])
RED = encoded(Image.new("RGB", (48, 48), "red"))


def test_a_body_is_answered_as_predict_answers_it_at_the_version_held(post, served):
    for image in TRIANGLE, RED, encoded(glyphs("7", 1)[0][0]):
        [expected] = served.predict(image)
        reply = post(data=image)
        assert reply.json() == expected | {"input": "body", "version": 4}
        assert reply.headers["Ensemble-Version"] == "4"


def test_multipart_gives_a_record_for_each_file_and_a_bad_one_fails_alone(post):
    files = [("file", (f"{label}.png", encoded(image))) for image, label in shapes(1)]
    assert post(files=files[:1]).json()["label"] == "triangle"
    *good, bad = post(files=[*files, ("file", ("torn.png", TRIANGLE[:200]))]).json()
    answers = [(record["input"], record["label"]) for record in good]
    assert answers == [("triangle.png", "triangle"), ("circle.png", "circle")]
    assert "truncated" in bad["error"]


def test_concurrent_requests_get_their_own_answers_and_a_bad_one_fails_alone(post):
    pairs = shapes(2) + stripes(1)
    bodies = [encoded(image) for image, _ in pairs]
    with ThreadPoolExecutor(8) as pool:
        bad, *good = pool.map(lambda body: post(data=body), [bodies[0][:200], *bodies])
    assert bad.status_code == 400
    assert "truncated" in bad.json()["error"]
    answers = [reply.json().get("nearest", reply.json()) for reply in good]
    assert [answer["label"] for answer in answers] == [label for _, label in pairs]
    assert post(data=TRIANGLE).ok


def test_the_query_can_name_the_task_or_forbid_unknown(post):
    assert post(data=TRIANGLE, params={"task": ["shapes", "digits"]}).json()["task"] == "shapes"
    assert post(data=RED, params={"reject": "false"}).json()["known"]
    assert post(data=RED, params={"task": "owls"}).status_code == 404
    assert "taks" in post(data=RED, params={"taks": "digits"}).json()["error"]
    assert "in the query" in post(files={"file": RED}, data={"task": "digits"}).json()["error"]


def test_a_named_task_still_rejects_and_the_metrics_count_it_either_way(post, url):
    before = scrape(url)["inputs_total"]
    rejected = post(data=TRIANGLE, params={"task": "digits"}).json()
    forced = post(data=TRIANGLE, params={"task": "digits", "reject": "false"}).json()
    assert (rejected["known"], forced["known"], forced["task"]) == (False, True, "digits")
    after = scrape(url)["inputs_total"]
    assert {
        kind: n - before.get(kind, 0) for kind, n in after.items() if n != before.get(kind)
    } == {("unknown",): 2}


def test_neither_a_path_nor_a_url_in_a_request_is_opened(post, data, url):
    for name in str(data / "shapes" / "train" / "triangle" / "0.png"), f"{url}/page.js":
        assert post(data=name).status_code == post(files={"file": (None, name)}).status_code == 400
    assert not any("/page.js" in labels for labels in scrape(url)["requests_total"])


def test_a_fifty_megapixel_photo_is_answered(post):
    photo = encoded(shapes(1)[0][0].resize((8160, 6144)), "JPEG", quality=95)
    assert post(data=photo, params={"reject": "false"}).json()["label"] == "triangle"


def test_what_is_past_a_limit_is_refused(post):
    megabytes = (bytes(1 << 20) for _ in range((MAX_BODY_BYTES >> 20) + 1))
    assert post(data=megabytes).status_code == 413
    assert post(data=io.BytesIO(bytes(MAX_BODY_BYTES + 1))).status_code == 413
    assert post(files=[("file", ("a", RED))] * (MAX_INPUTS + 1)).status_code == 400
    vast = post(data=encoded(Image.new("1", (10_000, 10_000))))
    assert (vast.status_code, "megapixels" in vast.json()["error"]) == (400, True)


def test_the_key_guards_all_but_health_checks_and_the_page(call, served):
    def status(method, path):
        route = path.format(model="ensemble", version=4, id=32 * "0")
        return call(method, route, {"Authorization": "Bearer wrong"}).status_code

    paths = call("GET", "/openapi.json").json()["paths"] | {"/openapi.json": ["get"]}
    statuses = {path: status(method, path) for path in paths for method in paths[path]}
    checks = {path for path in paths if path.endswith(("/healthz", "/live", "/ready"))}
    assert statuses == {path: 200 if path in checks else 401 for path in paths}
    assert {"/predict", "/tasks", "/metrics", "/v2"} <= paths.keys()
    assert call("GET", "/tasks").json() == served.tasks()


@pytest.mark.parametrize("model", ["TaskRecord", "Health"])
def test_replies_have_the_fields_that_the_description_requires(call, model):
    reply = call("GET", "/healthz").json() if model == "Health" else call("GET", "/tasks").json()[0]
    schema = call("GET", "/openapi.json").json()["components"]["schemas"][model]
    assert set(schema["required"]) <= reply.keys()


def test_the_key_is_in_no_log(post, url):
    assert post(data=TRIANGLE).ok
    assert requests.post(f"{url}/predict", TRIANGLE, timeout=60).status_code == 401
    folder = Path(ray._private.worker._global_node.get_logs_dir_path())
    logs = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    assert any(b"Replica" in log for log in logs)
    assert not any(KEY.encode() in log for log in logs)


def test_metrics_count_requests_routes_unknowns_and_the_cache(post, url):
    post(data=TRIANGLE)
    before = scrape(url)
    for body in TRIANGLE, TRIANGLE, RED, b"no image":
        post(data=body)
    after = scrape(url)

    def gain(name, *labels):
        return after[name][labels] - before[name].get(labels, 0)

    assert [gain("requests_total", "/predict", status) for status in ("200", "400")] == [3, 1]
    assert gain("request_seconds_count", "/predict") == 4
    assert gain("routes_total", "shapes") == 2
    assert [gain("inputs_total", kind) for kind in ("known", "unknown", "unreadable")] == [2, 1, 1]
    inputs = after["inputs_total"]
    share = inputs["unknown",] / (inputs["unknown",] + inputs["known",])
    assert after["unknown_ratio"][()] == pytest.approx(share)
    assert gain("expert_cache_hits_total") >= 2
    assert 1 <= after["expert_load_seconds_count"][()] <= 4
