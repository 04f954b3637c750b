"""A long list of tasks, over HTTP and on the page."""

import pytest
from playwright.sync_api import expect

from orchestrator.store.store import Store
from tests.orchestrator.serving.in_process import server_of
from tests.support import encoded, shapes


@pytest.fixture
def server(learned_copy):
    like = (store := Store(learned_copy)).snapshot().task("stripes")
    for number in range(110):
        store.commit(like.model_copy(update={"name": f"copy {number}"}))
    with server_of(learned_copy) as server:
        yield server


def test_it_is_whole_unless_a_page_or_a_search_is_asked_for(server):
    def names(query):
        return [task["name"] for task in server.call("GET", f"/tasks?{query}").json()]

    assert len(names("namespace=default")) == 113
    assert names("offset=2&limit=2") == ["digits", "copy 0"]
    assert names("search=TRIANG") == ["shapes"]
    assert server.call("GET", "/tasks?limit=0").json()["code"] == "invalid_option"


def test_the_page_shows_more_on_request_and_searches_them_all(server, page):
    page.goto(server.url)
    expect(page.locator("#tasks details")).to_have_count(100)
    page.get_by_role("button", name="Show more").click()
    expect(page.locator("#tasks details")).to_have_count(113)
    page.get_by_role("searchbox").fill("copy 109")
    expect(page.locator("#picker option")).to_have_text(["Any task", "copy 109"])


def test_a_file_that_is_chosen_while_the_page_loads_is_answered(server, page, tmp_path):
    (file := tmp_path / "one.png").write_bytes(encoded(shapes(1)[0][0]))
    held = []
    page.route("**/tasks?*", lambda route: held.append(route))
    with page.expect_request("**/tasks?*"):
        page.goto(server.url)
    page.set_input_files("#files", file)
    held[0].continue_()
    expect(page.locator(".answer h3")).to_have_text("triangle")
