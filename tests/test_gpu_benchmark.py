import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from workloads.classification.backbone import BackboneOptions

ABSENT = ("ray", "av", "fastapi", "uvicorn", "playwright")


@pytest.mark.system
def test_it_runs_with_neither_ray_nor_a_network(tmp_path):
    for name in ABSENT:
        (tmp_path / f"{name}.py").write_text("raise ModuleNotFoundError('not on this machine')")
    weights = hf_hub_download(f"timm/{BackboneOptions().backbone}", "model.safetensors")
    (file := tmp_path / "model.safetensors").symlink_to(weights)
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks", "gpu", "--weights", file, "--small", "--json"],
        cwd=Path(__file__).parents[1],
        env=os.environ | offline | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    tables = json.loads(result.stdout)
    assert [check["passed"] for check in tables["Checks"]] == [True] * 3
    works = " ".join(row["work"] for row in tables["Speed"] if row["over the bare backbone"])
    assert all(part in works for part in ("100 gates", "Adapters", "Decoding", "training"))
