import pytest
from playwright.sync_api import expect

from tests.orchestrator.serving.in_process import server_of
from tests.support import MARKUP

PARCEL, LIGHTS = "Where is my parcel? 📦", "dim the hall lights"


@pytest.fixture(scope="module")
def server(learned, tmp_path_factory):
    with server_of(learned, inbox=str(tmp_path_factory.mktemp("kept") / "inbox")) as server:
        yield server


@pytest.mark.parametrize(
    "body",
    [
        {"data": PARCEL.encode(), "headers": {"Content-Type": "text/plain; charset=utf-8"}},
        {"json": {"text": PARCEL}},
        {"data": f'{{"text": "{PARCEL}"}}'.encode()},
        {"data": {"text": PARCEL}},
        {"files": {"text": (None, PARCEL)}},
        {"files": {"file": ("mail.txt", PARCEL.encode())}},
    ],
)
def test_one_text_in_any_form_gets_one_record(server, body):
    record = server.call("POST", "/predict?reject=false", **body).json()
    assert (record["text"], record["label"], record["truncated"]) == (PARCEL, "delivery", False)


def test_a_list_gets_a_list_in_which_an_empty_text_fails_alone(server):
    def ask(*texts):
        return server.call("POST", "/predict", json={"text": texts}).json()

    assert [record["label"] for record in ask(LIGHTS)] == ["lights"]
    assert [record.get("code") for record in ask("", LIGHTS)] == ["invalid_input", None]


def test_plain_text_is_never_parsed(server):
    body = {"data": b'{"text": "a"}', "headers": {"Content-Type": "text/plain"}}
    assert server.call("POST", "/predict", **body).json()["text"] == '{"text": "a"}'


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"json": {"txt": "a"}}, 400, "JSON cannot be read"),
        ({"json": {"text": [1]}}, 400, "JSON cannot be read"),
        ({"json": {"text": "a", "top_k": 2}}, 400, "in the query"),
        ({"json": {"text": []}}, 400, "no input"),
        ({"json": {"text": ["a"] * 65}}, 413, "at most 64"),
        ({"json": {"text": "a" * (5 << 20)}}, 413, "4 MiB"),
        ({"files": {"file": ("a.csv", b"text\na\nb")}}, 400, "not one text"),
        ({"data": b"caf\xe9"}, 400, "not UTF-8"),
    ],
)
def test_a_wrong_request_is_refused_with_the_cause(server, body, status, cause):
    reply = server.call("POST", "/predict", **body)
    assert (reply.status_code, cause in reply.json()["error"]) == (status, True)


def test_the_open_inference_protocol_takes_plain_strings(server):
    tensor = {"name": "input", "datatype": "BYTES", "shape": [1], "data": [LIGHTS + "," * 2000]}
    body = {"inputs": [tensor], "outputs": [{"name": "task"}], "parameters": {"reject": False}}
    reply = server.call("POST", "/v2/models/ensemble/infer", json=body).json()
    assert reply["outputs"][0]["data"] == ["home"]


def test_the_page_answers_a_typed_text_and_review_shows_it_as_text(server, page):
    page.goto(server.url)
    page.get_by_label("Text", exact=True).fill(LIGHTS)
    page.keyboard.press("Enter")
    expect(page.locator("#answers h3")).to_have_text("lights")
    page.get_by_label("Text", exact=True).fill(MARKUP)
    page.get_by_role("button", name="Answer").click()
    expect(page.locator("#answers blockquote")).to_have_text([MARKUP, LIGHTS])
    page.get_by_role("button", name="This is wrong").first.click()
    page.locator("#answers").get_by_role("link", name="Review").click()
    expect(page.locator(".tile q", has_text="onerror")).to_have_text(MARKUP)
