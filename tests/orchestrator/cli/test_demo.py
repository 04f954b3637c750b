import pytest

from tests.support import json_lines, run


@pytest.mark.ray
@pytest.mark.system
def test_the_demo_learns_evaluates_serves_and_leaves_a_store(tmp_path):
    stages = json_lines(run("demo", "--json", cwd=tmp_path))
    *learned, evaluation, answer, review, extended, new_answer, files = (
        next(iter(stage.values())) for stage in stages
    )
    assert [task["parent"] for task in learned] == [None, None, "handwritten"]
    assert evaluation["accuracy"] > 0.8
    assert (answer["task"], answer["label"]) == ("handwritten", "0")
    assert {group["nearest"] for group in review["groups"]} == {"shapes"}
    assert (extended["extension"]["new_classes"], new_answer["label"]) == (["star"], "star")
    for task in learned:
        del task["suspects"]  # the store does not keep them
    listed = run("tasks", "--json", "--at", 3, "--store", files["store"], cwd=tmp_path)
    assert json_lines(listed) == [learned]
