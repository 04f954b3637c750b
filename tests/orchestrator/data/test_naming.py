from pathlib import Path

import pytest

from orchestrator import ExpertGateError
from orchestrator.data.naming import name_tasks


def test_the_last_part_of_a_path_names_the_task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cars.parquet").touch()
    Path("site=7").mkdir()
    given = ["a/birds/", "cars.parquet", "site=7", "owls=b/c=d", ".", [Path("x/v1.2")]]
    names = ["birds", "cars", "site=7", "owls", tmp_path.name, "v1.2"]
    assert list(name_tasks(given)) == names
    assert name_tasks(given)["owls"] == "b/c=d"


@pytest.mark.parametrize(
    "given", [["a/x", "b/x"], ["=path"], ["x="], ["a\x1b[2J=p"], [], [[(1, 2)]]]
)
def test_a_missing_doubled_or_unprintable_name_is_refused(given):
    with pytest.raises(ExpertGateError):
        name_tasks(given)
