"""Each small workload, through Ray Train, the gate actors, the server and its page."""

import pytest
from playwright.sync_api import expect, sync_playwright

from orchestrator import Ensemble, ExpertGateError
from tests.support import json_lines, program, run
from workloads.registry import find_workload

pytestmark = [pytest.mark.ray, pytest.mark.system]


def test_a_demo_learns_evaluates_and_serves(tmp_path):
    command = ["demo", "--workload", "thoughts", "--json"]
    stages = json_lines(run(*command, cwd=tmp_path))
    *learned, evaluation, answer, _ = (next(iter(stage.values())) for stage in stages)
    assert [task["parent"] for task in learned] == [None, None, "normal"]
    assert evaluation["routing_accuracy"] > 0.98
    assert answer["task"] == "faulty"
    assert "will be about" in answer["statement"]


@pytest.mark.parametrize(("workload", "pictures"), [("video", 4), ("factors", 1)])
def test_two_workers_learn_and_the_page_shows_pictures(cluster, tmp_path, workload, pictures):
    demo = find_workload(workload).demo(tmp_path / "data")
    name, data = demo.tasks.popitem()
    ensemble = Ensemble.create(tmp_path / "store", workload=workload, address=cluster)
    with pytest.raises(ExpertGateError, match="The settings are: steps, seed"):
        ensemble.learn(data, options={"stpes": 20})
    ensemble.learn(data, workers=2, options={"steps": 20})
    with (
        ensemble.serve(port=0) as url,
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=program("chromium")) as browser,
    ):
        (page := browser.new_page()).goto(url)
        page.set_input_files("#files", demo.example)
        expect(page.locator(".answer")).to_contain_text(f"Task {name}", timeout=120_000)
        expect(page.locator(".answer img.drawn")).to_have_count(pictures)
        expect(page.locator(".answer img.drawn").first).not_to_have_js_property("naturalWidth", 0)
