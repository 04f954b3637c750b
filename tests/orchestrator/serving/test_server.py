import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from orchestrator import Ensemble, ExpertGateError
from orchestrator.serving.guards import MAX_BODY_BYTES
from tests.support import encoded, glyphs, shapes, stripes

KEY = "a secret"


def test_another_host_is_refused_without_a_key(learned):
    with pytest.raises(ExpertGateError, match="Set EXPERTGATE_API_KEY"):
        Ensemble.open(learned).serve("0.0.0.0").__enter__()


def test_a_port_in_use_is_refused(learned):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        server = Ensemble.open(learned).serve(port=taken.getsockname()[1])
        with pytest.raises(ExpertGateError, match="another --port"):
            server.__enter__()


@pytest.mark.ray
class TestRunningServer:
    @pytest.fixture(scope="class")
    @staticmethod
    def url(learned, cluster):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("EXPERTGATE_API_KEY", KEY)
            with Ensemble.open(learned, address=cluster, gate_actors=2).serve(port=0) as url:
                yield url

    @pytest.fixture
    def post(self, url):
        headers = {"Authorization": f"Bearer {KEY}"}
        return lambda **body: requests.post(f"{url}/predict", headers=headers, timeout=60, **body)

    def test_a_body_is_answered_as_predict_answers_it(self, post, learned):
        for image, _ in shapes(1) + glyphs("7", 1):
            [expected] = Ensemble.open(learned).predict(encoded(image))
            assert post(data=encoded(image)).json() == expected | {"input": "body"}

    def test_multipart_gives_a_record_for_each_file(self, post):
        files = [("file", (f"{label}.png", encoded(image))) for image, label in shapes(1)]
        assert post(files=files[:1]).json()["label"] == "triangle"
        answers = [(r["input"], r["label"]) for r in post(files=files).json()]
        assert answers == [("triangle.png", "triangle"), ("circle.png", "circle")]

    def test_concurrent_requests_get_their_own_answers_and_a_bad_one_fails_alone(self, post):
        pairs = shapes(2) + stripes(1)
        bodies = [encoded(image) for image, _ in pairs]
        with ThreadPoolExecutor(8) as pool:
            bad, *good = pool.map(lambda body: post(data=body), [bodies[0][:200], *bodies])
        assert bad.status_code == 400
        assert "truncated" in bad.json()["error"]
        answers = [reply.json().get("nearest", reply.json()) for reply in good]
        assert [answer["label"] for answer in answers] == [label for _, label in pairs]

    def test_a_path_in_a_request_is_not_opened(self, post, data):
        path = str(data / "shapes" / "train" / "triangle" / "0.png")
        assert post(data=path).status_code == post(files={"file": (None, path)}).status_code == 400

    def test_a_chunked_body_past_the_limit_is_refused(self, post):
        assert (
            post(data=(bytes(1 << 20) for _ in range((MAX_BODY_BYTES >> 20) + 1))).status_code
            == 413
        )

    def test_the_key_guards_all_but_the_health_check(self, url, learned):
        def get(route, key):
            return requests.get(url + route, headers={"Authorization": f"Bearer {key}"}, timeout=60)

        assert get("/tasks", KEY).json() == Ensemble.open(learned).tasks()
        assert get("/tasks", "wrong").status_code == 401
        assert requests.post(f"{url}/predict", b"x", timeout=60).status_code == 401
        assert get("/healthz", "wrong").json() == {"status": "ok", "version": 3}
