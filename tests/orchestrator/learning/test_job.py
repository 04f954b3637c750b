import signal

import pytest
import requests

from orchestrator import Ensemble, ExpertGateError
from tests.support import encoded, glyphs, json_lines, run, shapes, write_folders

pytestmark = pytest.mark.ray


def test_a_new_process_searches_and_learns_by_lwf_and_another_predicts(
    learned_copy, cluster, tmp_path
):
    folder = write_folders(tmp_path / "again", glyphs("017", seed=5))
    shared = ["--store", learned_copy, "--json"]
    result = run(
        "learn",
        folder,
        "--depth",
        2,
        "--transfer",
        "lwf",
        "--tune",
        3,
        "--address",
        cluster,
        *shared,
    )
    [task] = json_lines(result)
    assert (task["name"], task["parent"], task["transfer"]) == ("again", "digits", "lwf")
    assert task["losses"]["distillation"] > 0
    assert "The best of 3 plans" in task["reason"]
    assert "Warning: again is likely to take" in result.stderr.splitlines()[-1]
    assert "again: LwF on 2 blocks" in result.stderr
    ours = ("again:", "joining", "loading", "Warning: again")
    assert [line for line in result.stderr.splitlines() if not line.startswith(ours)] == []

    [answer] = json_lines(run("predict", folder / "1" / "20.png", "--no-reject", *shared))
    assert answer["label"] == "1"


def test_learning_finishes_while_gates_and_serve_are_up(learned_copy, cluster):
    ensemble = Ensemble.open(learned_copy, address=cluster)
    handler = signal.getsignal(signal.SIGINT)
    with ensemble.serve(port=0) as url:
        [task] = ensemble.learn({"letters": glyphs("KW")}, depth=0)
        with pytest.raises(ExpertGateError, match="Task 'child': The parent is only a head"):
            ensemble.learn({"child": glyphs("AB")}, parent="shapes")
        answer = requests.post(f"{url}/predict", encoded(shapes(1)[0][0]), timeout=60).json()
    assert task["classes"] == ["K", "W"]
    assert (answer["task"], answer["label"]) == ("shapes", "triangle")
    assert signal.getsignal(signal.SIGINT) is handler
