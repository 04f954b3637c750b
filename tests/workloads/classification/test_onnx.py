"""`export`, checked by running the example in docs/export.md with only its three packages."""

import re
import shutil
import subprocess
import sys
from importlib.metadata import files
from pathlib import Path
from statistics import fmean

import pytest

from orchestrator import Ensemble, ExpertGateError
from tests.support import glyphs, learn_here, stripes

ROOT = Path(__file__).parents[3]
[EXAMPLE] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def edge_python(tmp_path_factory):
    """A new virtual environment, with links to these packages and to nothing else."""
    folder = tmp_path_factory.mktemp("edge")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    [site] = folder.glob("lib/*/site-packages")
    for package in ("onnxruntime", "numpy", "pillow"):
        tops = {own.parts[0]: own.dist.locate_file(own.parts[0]) for own in files(package)}
        for name in tops.keys() - {".."}:
            (site / name).symlink_to(tops[name])
    assert subprocess.run([folder / "bin/python", "-c", "import torch"], capture_output=True).stderr
    return folder / "bin/python"


def edge_answers(edge_python, ensemble, task, images, folder):
    """What the example prints for each image: its label, or "unknown"."""
    ensemble.export(task, output=folder / "birds.onnx")
    assert [path.name for path in folder.glob("*.onnx*")] == ["birds.onnx"]
    assert str(ROOT).encode() not in (folder / "birds.onnx").read_bytes()
    printed = subprocess.check_output([edge_python, "-c", EXAMPLE, *images], cwd=folder, text=True)
    return [line.split()[1] for line in printed.splitlines()]


def agreement(answers, store, task, images):
    records = Ensemble.open(store).predict(images, task=task)
    return fmean(a == (own["label"] or "unknown") for a, own in zip(answers, records, strict=True))


def test_the_example_has_ten_lines():
    assert len([line for line in EXAMPLE.splitlines() if line]) <= 10


def test_the_default_backbone_with_an_adapter_agrees_with_predict(
    edge_python, tmp_path, monkeypatch
):
    ensemble = Ensemble.create(tmp_path / "store", image_size=56)
    learn_here(ensemble.path, "digits", glyphs("0O17", 20), depth=2)
    pairs = [*glyphs("0O17", 100, seed=1), *stripes(3)]
    images = [tmp_path / f"{number}.png" for number in range(len(pairs))]
    for path, (image, _) in zip(images, pairs, strict=True):
        image.save(path)
    answers = edge_answers(edge_python, ensemble, "digits", images, tmp_path)
    assert set(answers) == {*"0O17", "unknown"}
    assert agreement(answers, ensemble.path, "digits", images) >= 0.97, "bfloat16 turns near ties"
    monkeypatch.setenv("EXPERTGATE_PRECISION", "float32")
    assert agreement(answers, ensemble.path, "digits", images) >= 0.995


def test_in_float32_a_tuned_copy_of_format_1_agrees_exactly(edge_python, tmp_path, monkeypatch):
    monkeypatch.setenv("EXPERTGATE_PRECISION", "float32")
    kept = ROOT / "tests/orchestrator/store/kept/format-1"
    ensemble = Ensemble.open(shutil.copytree(kept / "store", tmp_path / "store"))
    task = max(ensemble.tasks(), key=lambda task: task["depth"])
    images = sorted((kept / "inputs").iterdir())
    answers = edge_answers(edge_python, ensemble, task["name"], images, tmp_path)
    assert task["depth"] > 0
    assert agreement(answers, ensemble.path, task["name"], images) == 1


def test_a_wrong_name_or_place_is_refused(cli, learned, tmp_path):
    assert "[task_not_found]" in cli("export", "x", "--output", "x.onnx", "--store", learned)[2]
    with pytest.raises(ExpertGateError, match=r"FILE\.onnx"):
        Ensemble.open(learned).export("shapes", output=tmp_path / "model.pt")
