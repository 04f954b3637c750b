import pandas as pd
import pytest

from orchestrator.cli.output import write_records


@pytest.mark.parametrize(("suffix", "read"), [("csv", pd.read_csv), ("parquet", pd.read_parquet)])
def test_a_file_name_that_is_not_utf_8_is_spelled_out(tmp_path, suffix, read):
    write_records([{"input": "caf\udce9.png"}], path := tmp_path / f"out.{suffix}")
    assert read(path)["input"].tolist() == ["caf\\udce9.png"]
