import subprocess
import sys

from jupyter_client.manager import run_kernel

from orchestrator import Ensemble, flat_metrics


def test_a_notebook_shows_progress_and_a_script_does_not(learned, data, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    code = f"import orchestrator as o; o.Ensemble.open('{learned}').evaluate('{data}/shapes')"
    messages = []
    with run_kernel() as kernel:
        reply = kernel.execute_interactive(code, output_hook=messages.append, timeout=300)
    shown = "".join(message["content"].get("text", "") for message in messages)
    assert (reply["content"]["status"], "\rshapes: evaluating" in shown) == ("ok", True)
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).stderr == b""


def test_flat_metrics_hold_every_number_of_an_evaluation(learned, data):
    metrics = Ensemble.open(learned).evaluate(data / "shapes", against=1)
    flat = flat_metrics(metrics)
    assert flat["accuracy"] == metrics["accuracy"]
    assert flat["tasks/shapes/classes/circle/support"] == 8
    assert {type(value) for value in flat.values()} == {float}


def test_names_that_a_tracker_would_refuse_are_changed_and_stay_distinct():
    flat = flat_metrics({"a/b": {"..": 1}, "a+b": {"é": 2}, "failed": ["x"], "x" * 300: 3})
    assert flat == {"a_b/__": 1, "a_b-2/é": 2, "x" * 60: 3}
