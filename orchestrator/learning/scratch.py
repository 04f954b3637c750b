"""Disk space for one task's cache. It holds training data, so it must not outlast the learning."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout


def cache_root() -> Path:
    # Not the temporary folder, which is often held in memory.
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("EXPERTGATE_CACHE") or home / "expertgate").expanduser().resolve()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private, empty folder. Those that killed runs left behind are removed first."""
    root = cache_root()
    for lock in root.glob("learn-*.lock"):
        with suppress(Timeout, PermissionError), _owning(lock.with_suffix("")):
            pass
    folder = root / f"learn-{uuid.uuid4().hex}"
    with _owning(folder, wait=True):
        folder.mkdir(mode=0o700)
        yield folder


@contextmanager
def _owning(folder: Path, wait: bool = False) -> Iterator[None]:
    lock = folder.with_suffix(".lock")
    with FileLock(lock, blocking=wait):
        try:
            yield
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            lock.unlink(missing_ok=True)
