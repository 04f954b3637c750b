import pytest
import torch

from workloads import rows as module
from workloads.rows import Rows


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32])
def test_rows_come_back_as_written_in_any_order(tmp_path, dtype):
    whole = torch.arange(60).view(10, 2, 3).to(dtype)
    for part in whole.split(4):
        Rows(tmp_path / "rows").append(part)
    rows, wanted = Rows(tmp_path / "rows"), torch.tensor([9, 0, 4, 4])
    assert len(rows) == 10
    assert torch.equal(rows[wanted], whole[wanted])
    with pytest.raises(IndexError):
        rows[torch.tensor([10])]


def test_chunks_cover_the_mask_within_the_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "CHUNK_BYTES", 16)
    (rows := Rows(tmp_path / "rows")).append(torch.arange(20.0).view(10, 2))
    chunks = [chunk[:, 0].tolist() for _, chunk in rows.chunks(torch.arange(10) % 2 == 0)]
    assert chunks == [[0, 4], [8, 12], [16]]


def test_what_a_killed_writer_left_does_not_shift_later_rows(tmp_path):
    rows, values = Rows(tmp_path / "rows"), torch.arange(12.0).view(4, 3)
    (tmp_path / "rows.json").write_text("[[3")
    rows.append(values[:2])
    with (tmp_path / "rows").open("ab") as file:
        file.write(b"torn row")
    rows.append(values[len(rows) :])
    assert torch.equal(rows[torch.arange(4)], values)
