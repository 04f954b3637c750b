import subprocess
import sys

import pytest

from orchestrator import ExpertGateError
from orchestrator.data.scratch import scratch_folder

DIE = """
import os
from orchestrator.data.scratch import scratch_folder
with scratch_folder() as folder:
    (folder / "pixels").write_text("a user's image")
    print(folder, flush=True)
    os._exit(0)
"""


def test_a_killed_runs_data_is_removed_and_a_live_runs_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("EXPERTGATE_CACHE", str(tmp_path))
    with scratch_folder() as live:
        dead = subprocess.check_output([sys.executable, "-c", DIE], text=True).strip()
        assert (live.parent / dead / "pixels").exists()
        with scratch_folder():
            assert live.exists()
            assert not (live.parent / dead).exists()
    assert not list(live.parent.iterdir())


def test_a_cache_that_cannot_be_made_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("EXPERTGATE_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.raises(ExpertGateError, match=r"file/cache cannot be written.*EXPERTGATE_CACHE"):
        scratch_folder().__enter__()
