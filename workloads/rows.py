"""A tensor on disk, for data that need not fit in memory."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

CHUNK_BYTES = 32 << 20


class Rows:
    """An append-only tensor in a file, with random access to its rows.

    The file is read, not memory-mapped, so a process's resident size does not grow with the data. A
    JSON header beside it holds a row's shape and dtype.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._header = path.with_suffix(".json")

    def append(self, batch: Tensor) -> None:
        """Append a [batch, ...] tensor, first discarding any partial write by a killed process."""
        if not self._path.exists():
            dtype = str(batch.dtype).removeprefix("torch.")
            self._header.write_text(json.dumps([batch.shape[1:], dtype]))
        with self._path.open("ab") as file:
            if partial_bytes := file.tell() % self._layout()[2]:
                file.truncate(file.tell() - partial_bytes)
            file.write(batch.cpu().contiguous().view(torch.uint8).numpy().data)

    def __len__(self) -> int:
        return self._path.stat().st_size // self._layout()[2] if self._path.exists() else 0

    @property
    def width(self) -> int:
        """The size of a row's last dimension."""
        return self._layout()[0][-1]

    def __getitem__(self, indices: Tensor) -> Tensor:
        shape, dtype, row_bytes = self._layout()
        raw = torch.empty(len(indices), row_bytes, dtype=torch.uint8)
        with self._path.open("rb", buffering=0) as file:
            for row, index in zip(raw.numpy(), indices.tolist(), strict=True):
                file.seek(index * row_bytes)
                if file.readinto(row) != row_bytes:
                    raise IndexError(f"{self._path} has no row {index}")
        return raw.view(dtype).view(len(indices), *shape)

    def chunks(self, mask: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield (indices, rows) for the rows that a mask selects, up to CHUNK_BYTES at a time."""
        for indices in mask.nonzero()[:, 0].split(max(1, CHUNK_BYTES // self._layout()[2])):
            yield indices, self[indices]

    def _layout(self) -> tuple[list[int], torch.dtype, int]:
        """Return a row's shape, its dtype and its size in bytes."""
        shape, name = json.loads(self._header.read_text())
        dtype = getattr(torch, name)
        return shape, dtype, math.prod(shape) * dtype.itemsize
