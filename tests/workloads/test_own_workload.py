"""The example in the docs, as a package of its own."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import requests

from tests.support import json_lines, run, serving

PAGE = Path(__file__).parents[2] / "docs" / "own-workload.md"


@pytest.mark.ray
@pytest.mark.system
def test_it_is_installed_learned_and_served(tmp_path, monkeypatch):
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL):
        (tmp_path / name).write_text(text)
    install = ["install", "--no-index", "--no-build-isolation", "--target", "site", "."]
    subprocess.run([sys.executable, "-m", "pip", *install], cwd=tmp_path, check=True)
    (tmp_path / "prices.py").unlink()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.chdir(tmp_path)
    for town, latitude, rate in [("north", 59.9, 6000), ("south", 38.7, 3000)]:
        flats = np.random.default_rng(0).normal([latitude, 80], [0.05, 15], (200, 2))
        np.savetxt(f"{town}.csv", np.c_[flats, rate * flats[:, 1]], delimiter=",", header="a,b,c")

    assert run("init", "--workload", "prices").returncode == 0
    learned = json_lines(run("learn", "north.csv", "south.csv", "--json"))
    assert [task["parent"] for task in learned] == [None, "north"]
    assert json_lines(run("learn", "north.csv", "--json"))[0]["unchanged"]
    assert "already has a task" in run("learn", "north=south.csv").stderr
    Path("flat.json").write_text("[59.9, 80]")
    undrawn = run("predict", "flat.json", "--pictures", "drawn")
    assert (undrawn.returncode, "None of the answers has a picture" in undrawn.stderr) == (1, True)
    [metrics] = json_lines(run("evaluate", "north.csv", "south.csv", "--json"))
    assert metrics["error"] < 5000
    with serving() as url:
        north, south, sea, junk = (
            requests.post(f"{url}/predict", body, timeout=120).json()
            for body in ("[59.9, 80]", "[38.7, 80]", "[0, 80]", "junk")
        )
    assert (north["task"], north["price"]) == ("north", pytest.approx(480_000, rel=0.02))
    assert (south["task"], south["price"]) == ("south", pytest.approx(240_000, rel=0.02))
    assert (sea["known"], sea["price"]) == (False, None)
    assert "not a flat" in junk["error"]
