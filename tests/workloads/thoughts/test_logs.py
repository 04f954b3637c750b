import pandas as pd
import pytest

from workloads.errors import ExpertGateError
from workloads.thoughts.logs import read_log
from workloads.thoughts.queries import to_query

VALUES = [[0.5, 20], [1.5, 21], [-2.25, 22]]


def read(source, **columns):
    source = source.encode() if isinstance(source, str) else source
    return [(list(segment.names), segment.values.tolist()) for segment in read_log(source, columns)]


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n0.5,20\n1.5,21\n-2.25,22",
        "\ufeffPlant 7\r\n\r\nStep;a;b\r\n1;0,5;20\r\n;;\r\n2;1,5;21\r\n3;-2,25;22\r\n",
        "step\ta\tb\n10\t-2.25\t22\n9\t1.5\t21\n8\t0.5\t20",
        ",a,status,b\n0,0.5,ok,20\n1,1.5,ok,21\n2,-2.25,low,22",
        "Timestamp,a,b\n2026-01-31T23:59:59,0.5,20\n2026-02-01T00:00:00,1.5,21\n"
        "2026-02-01T00:00:01,-2.25,22",
        "time,a,b\n23:58,0.5,20\n23:59,1.5,21\n00:00,-2.25,22",
        "date,a,b\n01/02/2026,0.5,20\n02/02/2026,1.5,21\n03/02/2026,-2.25,22",
        "date,a,b\n31.01.2026,0.5,20\n01.02.2026,1.5,21\n02.02.2026,-2.25,22",
        "Date,Time,a,b\n1/31/2026,23:00,0.5,20\n2/1/2026,0:00,1.5,21\n2/1/2026,1:00,-2.25,22",
    ],
)
def test_a_log_as_people_save_it(text):
    assert read(text) == [(["a", "b"], VALUES)]


@pytest.mark.parametrize("cell", ["1,013,000.5", "1.013.000,5", "1\xa0013\xa0000,5", "1'013'000.5"])
def test_thousands_are_read(cell):
    assert read(f"a;b\n{cell};2") == [(["a", "b"], [[1013000.5, 2]])]


def test_parquet_with_timestamps(tmp_path):
    table = pd.DataFrame(VALUES, columns=["a", "b"]).assign(at=pd.date_range("2026", periods=3))
    table[::-1].to_parquet(tmp_path / "log.parquet")
    assert read(tmp_path / "log.parquet", step="at") == [(["a", "b"], VALUES)]


def test_json_rows_are_sorted_by_their_steps_too():
    rows = [{"time": "2026-01-02", "a": 1, "b": 2}, {"time": "2026-01-01", "a": 3, "b": 4}]
    assert to_query({"rows": rows}).rows.tolist() == [[3, 4], [1, 2]]


def test_episodes_and_gaps_split_the_rows():
    rows = ["1,0", "2,0", "1,1", "2,1", "1,2", "1,7"]
    text = "run,step,a,b\n" + "".join(f"{row},{n},0\n" for n, row in enumerate(rows))
    assert [[a for a, _ in values] for _, values in read(text)] == [[0, 2, 4], [5], [1, 3]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n3,inf", "line 3 has 'inf' for 'b'"),
        ("a,b\n1,2\n,4", "line 3 has nothing for 'a'"),
        ("a,b\n,2\n3,4", "line 2 has nothing for 'a'"),
        ("a,b,status\nERR,ERR,ok\n1,2,ok", "line 2 has 'ERR' for 'a'"),
        ("a,b,c\n1,,2\n3,4,5", "line 2 has nothing for 'b'"),
        ("a,b\n1,2\nERR,4", "line 3 has 'ERR' for 'a'"),
        ("a;b\n1,234;2\n3;4", "decimals or thousands"),
        ("step,a,b\n1,1,2\n1,3,4", "the step '1' twice"),
        ("step,a,b\n1,1,2\nsoon,3,4", "line 3 has the step 'soon'"),
        ("a,A\n1,2", "two columns named"),
        ("1,2\n3,4", "no header"),
        ("a,b\nn/a,2\n3,4", "neither names nor numbers"),
        ("a,b\nm,kg\n3,4", "header of The input could be"),
        ("step,a,b\n1,1,2\n2,1,2\n9,3,4", "after a gap"),
        ('{"rows": [{"a": 1, "b": 2}]}', "not in the right form"),
        ('{"rows": [{"a": 1, "b": 2}, {"a": 1}]}', "nothing for 'b'"),
        ('{"rows": [{"a": NaN, "b": 1}, {"a": 1, "b": 2}]}', "not a finite number"),
    ],
)
def test_faults_are_named(text, message):
    with pytest.raises(ExpertGateError, match=message):
        to_query(text.encode())
