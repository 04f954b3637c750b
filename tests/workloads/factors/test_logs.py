import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.support import encoded
from workloads.base import Data
from workloads.errors import ExpertGateError
from workloads.factors.cache import TransitionCache
from workloads.factors.logs import read_transitions
from workloads.factors.queries import to_query
from workloads.factors.workload import Factors


def write(path, last=None, without=None):
    rows = [{"state": [n, 0.0], "action": n % 2, "next_state": [n, 1.0]} for n in range(120)]
    rows[-1] |= last or {}
    table = pa.Table.from_pylist(rows)
    pq.write_table(table.drop_columns(without or []), path / "log.parquet")
    return Data(path / "log.parquet")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"last": {"state": [1.0], "next_state": [2.0]}}, "#119: One state is a list of 1 numbers"),
        ({"last": {"next_state": [float("inf"), 0]}}, "#119: .* not finite"),
        ({"last": {"next_state": [None, 0]}}, "#119: .* missing"),
        ({"last": {"action": None}}, "#119: The action is None"),
        ({"without": ["next_state"]}, "no 'next_state' column"),
    ],
)
def test_faults_are_named(tmp_path, fault, message):
    with pytest.raises(ExpertGateError, match=message):
        Factors.survey(write(tmp_path, **fault), lambda _: None)


def test_an_action_that_does_nothing_is_reported(tmp_path):
    data = write(tmp_path, {"action": 7, "next_state": [119, 0.0]})
    notes = Factors({}, {}).cache(data, tmp_path, lambda _: None, None).notes
    assert notes == ["The action '7' never changes the state."]
    assert TransitionCache(tmp_path).propensities[-1] == pytest.approx(1 / 120)


def test_a_spreadsheet_of_paths(tmp_path):
    for level in (0, 255):
        Image.new("L", (4, 3), level).save(tmp_path / f"{level}.png")
    text = "My log\n\nState;Move;Next State;Behaviour prob\n0.png;up;255.png;0,25\n"
    (tmp_path / "log.csv").write_text(text)
    [row] = read_transitions(Data(tmp_path, {"action": "move"}), "train")
    assert (row.state.max(), row.action, row.next_state.min(), row.propensity) == (0, "up", 1, 0.25)


def test_a_first_row_without_states_is_named(tmp_path):
    (tmp_path / "log.csv").write_text("state,action,next_state\nlost,up,lost\n[1],down,[2]\n")
    with pytest.raises(ExpertGateError, match=r"log\.csv, line 2"):
        list(read_transitions(Data(tmp_path), "train"))


def test_a_query_cannot_name_a_file(tmp_path):
    (tmp_path / "a.png").write_bytes(encoded(Image.new("L", (4, 4))))
    with pytest.raises(ExpertGateError, match="base64"):
        to_query(f'{{"state": "{tmp_path}/a.png"}}'.encode())
