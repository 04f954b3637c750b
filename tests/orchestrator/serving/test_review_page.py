"""The Review view in a real browser. The last test closes the whole loop on Ray Serve."""

import json

import pytest
import requests
from playwright.sync_api import expect

from orchestrator import Ensemble
from tests.orchestrator.serving.in_process import server_of
from tests.support import (
    MARKUP,
    eventually,
    files_of,
    json_lines,
    learn_here,
    run,
    shapes,
    steady_load,
    waves,
)

RED, BLUE = files_of(waves(["red"], 14)), files_of(waves(["blue"], 8))


@pytest.fixture
def server(learned_copy, tmp_path):
    with server_of(learned_copy, inbox=str(tmp_path / "inbox")) as server:
        server.send(RED + BLUE)
        yield server


def card(page, title):
    return page.get_by_role("article", name=title, exact=True)


def expect_cards(page, *cards):
    sizes = [f"{size} input{'s' * (size != 1)}" for _, size in cards]
    expect(page.locator(".group h3")).to_have_text([title for title, _ in cards])
    expect(page.locator(".group h3 + span")).to_have_text(sizes)


def test_a_group_is_labelled_by_mouse_and_names_stay_text(server, page):
    page.goto(f"{server.url}/review")
    expect_cards(page, ("Group 1", 14), ("Group 2", 8))
    expect(page.locator(".tile img").first).to_have_js_property("naturalWidth", 48)
    card(page, "Group 2").get_by_label("Class").fill("typed but not sent")
    card(page, "Group 1").get_by_label("Task").fill(MARKUP)
    card(page, "Group 1").get_by_label("Class").fill(MARKUP)
    card(page, "Group 1").get_by_role("button", name="Label all").click()
    expect(card(page, MARKUP)).to_contain_text(f"in the task {MARKUP}")
    expect(card(page, "Group 2").get_by_label("Class")).to_have_value("typed but not sent")

    card(page, "Group 2").locator(".tile").first.click()
    page.get_by_label("Move to").select_option(label=f"{MARKUP} ({MARKUP})")
    page.get_by_role("button", name="Move", exact=True).click()
    expect_cards(page, ("Group 2", 7), (MARKUP, 15))
    card(page, "Group 2").get_by_role("button", name="Discard all").click()
    expect_cards(page, (MARKUP, 15))
    page.reload()
    expect_cards(page, (MARKUP, 15))
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_everything_can_be_done_by_keyboard(server, page):
    def press(*keys, then):
        for key in keys:
            page.keyboard.press(key) if key[0].isupper() else page.keyboard.type(key)
        expect(page.get_by_role("status")).to_contain_text(then)

    page.goto(f"{server.url}/review")
    expect(page.locator(".group")).to_have_count(2)
    press(*["Tab"] * 5, "Delete", then="Discarded 1 input")
    press("Space", "ArrowRight", "Space", "m", "ArrowDown", "ArrowDown", "Enter", then="Moved 2")
    press("l", "waves", "Tab", "odd", "Enter", then="Labelled 1 input odd")
    suggested = page.locator(".tile:focus span").inner_text().removesuffix("?")
    press("a", then=f"Labelled 1 input {suggested}")
    press("g", "Control+a", "waves", "Tab", "red", "Enter", then="Labelled 9 inputs red")
    page.reload()
    expect_cards(page, ("Group 1", 10), (suggested, 1), ("odd", 1), ("red", 9))


def test_the_try_view_picks_a_task_and_reports_a_wrong_answer(server, page):
    page.goto(server.url)
    page.get_by_label("Answer with").select_option("stripes")
    [triangle, _] = files_of(shapes(1))
    page.set_input_files("#files", {"name": "t.png", "mimeType": "image/png", "buffer": triangle})
    expect(page.locator(".answer")).to_contain_text("of the task stripes")
    expect(page.locator(".top")).to_have_count(3)
    page.get_by_role("button", name="This is wrong").click()
    page.locator(".answer").get_by_role("link", name="Review").click()
    expect(card(page, "Reported").locator(".tile")).to_have_text(["triangle?"])


def test_a_page_of_another_site_cannot_discard(server, page):
    before = server.call("GET", "/inbox").json()
    page.goto(server.url.replace("127.0.0.1", "localhost") + "/healthz")  # another origin
    body = {"inputs": [each["id"] for each in before["inputs"]], "discard": True}
    with page.expect_response(f"{server.url}/inbox/reviews") as sent:
        page.evaluate(
            "([url, body]) => fetch(url, {method: 'POST', mode: 'no-cors', body})",
            [f"{server.url}/inbox/reviews", json.dumps(body)],
        )
    assert (sent.value.status, server.call("GET", "/inbox").json()) == (403, before)


@pytest.mark.ray
def test_a_new_class_goes_from_unknown_to_answered_on_a_live_server(blank, cluster, page, tmp_path):
    def ask(image, key):
        headers = {"Authorization": f"Bearer {key}"}
        return requests.post(f"{url}/predict", image, headers=headers, timeout=300)

    def kept():
        return len(list(inbox.glob("acme/*.entry")))

    learn_here(blank, "shapes", shapes(30), depth=0, namespace="acme")
    own, inbox = ["--store", blank, "--namespace", "acme", "--json"], tmp_path / "inbox"
    [made] = json_lines(run("keys", "add", *own))
    key, [triangle, _] = made["key"], files_of(shapes(1))
    *first, held_out = files_of(waves(["red"], 25))

    ensemble = Ensemble.open(blank, address=cluster, gate_actors=2)
    with ensemble.serve(port=0, inbox=inbox, timeout=300) as url:
        with steady_load(url, [triangle], clients=1, pause=0.3, key=key) as replies:
            assert not any(ask(image, key).json()["known"] for image in first)
            eventually(lambda: kept() >= len(first))

            page.goto(f"{url}/review")
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(card(page, "Group 1")).to_contain_text("24 inputs")
            card(page, "Group 1").get_by_label("Task").fill("shapes")
            card(page, "Group 1").get_by_label("Class").fill("target")
            page.keyboard.press("Enter")
            expect(page.locator("#command")).to_have_text(
                "expertgate learn --inbox PLACE --namespace acme"
            )
            expect(card(page, "target")).to_be_visible()

            [task] = json_lines(run("learn", "--inbox", inbox, "--address", cluster, *own))
            assert (task["extension"]["new_classes"], kept()) == (["target"], 0)
            eventually(lambda: replies[-1][1].json()["version"] == 2)
            assert ask(held_out, key).json()["label"] == "target"
            expect(page.locator("#summary")).to_have_text("The inbox is empty")
        assert {reply.json().get("label") for _, reply in replies} == {"triangle"}

        json_lines(run("keys", "revoke", made["id"], "--store", blank, "--json"))
        eventually(lambda: ask(triangle, key).status_code == 401)
        later = ensemble.keys.add("acme")["key"]
        eventually(lambda: ask(triangle, later).ok)
