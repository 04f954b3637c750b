"""Reads large data from a bucket: whole folders in parallel ranges, and one file as a stream."""

import io
import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.data.scratch import CACHE_VARIABLE
from orchestrator.progress import Progress, begin, silent
from orchestrator.store.bucket import Bucket
from orchestrator.store.locations import FileInfo
from workloads.batching import batched
from workloads.errors import ExpertGateError

THREADS = 16
RANGE_BYTES = 8 << 20


def download(bucket: Bucket, key: str, folder: Path, progress: Progress = silent) -> None:
    """Copy a file, or all the files below a key, to the same key inside a folder.

    Raises FileNotFoundError if there are none.
    """
    url = f"{bucket.root}/{key}".rstrip("/")
    files = _safe(bucket.walk(key) or {key: bucket.info(key)})
    check_room(f"{url} takes", sum(info.size for info in files.values()), folder)

    def fetch(part: tuple[str, int]) -> None:
        name, start = part
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if not (info := files[name]).size and _is_folder_marker(bucket, name):
            return path.mkdir(exist_ok=True)
        path.touch()
        with path.open("r+b") as file:
            file.seek(start)
            end = min(start + RANGE_BYTES, info.size)
            return file.writelines(bucket.stream(name, start, end, info.etag))

    parts = [
        (name, start)
        for name, info in files.items()
        for start in range(0, info.size or 1, RANGE_BYTES)
    ]
    advance = begin(progress, f"downloading {url}", len(parts))
    with ThreadPoolExecutor(THREADS) as pool:
        for batch in batched(parts, 64 * THREADS):
            for _ in pool.map(fetch, batch):
                advance(1)


def check_room(subject: str, size: int, folder: Path) -> None:
    """Raise unless a folder of the cache has room for so many bytes. `subject` ends in a verb."""
    if size > (room := shutil.disk_usage(folder).free):
        raise ExpertGateError(
            f"{subject} {size >> 20:,} MiB, and the cache has room for {room >> 20:,}. "
            f"Name a larger folder in {CACHE_VARIABLE}.",
            "storage_error",
        )


def _safe(files: Mapping[str, FileInfo]) -> dict[str, FileInfo]:
    """Leave out the keys that would climb out of a folder, or that are folders as well as files."""
    folders = {str(parent) for key in files for parent in Path(key).parents}
    return {k: info for k, info in files.items() if k not in folders and ".." not in Path(k).parts}


def _is_folder_marker(bucket: Bucket, key: str) -> bool:
    """A listing drops the closing slash of a marker's key, so nothing is found under that name."""
    with suppress(FileNotFoundError):
        bucket.info(key)
        return False
    return True


class RemoteFile(io.RawIOBase):
    """A file in a bucket, read in place. Reads that follow one another share one request."""

    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket, self._key, self._info = bucket, key, bucket.info(key)
        self._position, self._unread = 0, memoryview(b"")
        self._chunks: Iterator[bytes] | None = None

    def readable(self) -> bool:
        """It is."""
        return True

    def seekable(self) -> bool:
        """It is."""
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Move to another place, and return it."""
        if (position := offset + (0, self._position, self._info.size)[whence]) < 0:
            raise OSError("the file is too short")
        if position != self._position:
            self._position, self._unread, self._chunks = position, memoryview(b""), None
        return position

    def readinto(self, buffer: Any) -> int:
        """Read the next bytes into a buffer, and return how many there were."""
        if not self._unread and self._position < self._info.size:
            self._chunks = self._chunks or self._bucket.stream(
                self._key, self._position, self._info.size, self._info.etag
            )
            self._unread = memoryview(next(self._chunks))
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        self._position += count
        return count
