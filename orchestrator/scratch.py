"""Disk space for a cache or a download. It holds users' data, so it must not outlast its use."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from orchestrator.store.places import is_remote, resolve

VARIABLE = "EXPERTGATE_CACHE"


def cache_bucket() -> str | None:
    """The place for caches and checkpoints that every node can reach, if the user named one."""
    return str(resolve(named)) if is_remote(named := os.environ.get(VARIABLE, "")) else None


def cache_root() -> Path:
    # Not the temporary folder, which is often held in memory.
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    named = None if cache_bucket() else os.environ.get(VARIABLE)
    return Path(named or home / "expertgate").expanduser().resolve()


@contextmanager
def scratch_folder(prefix: str = "learn") -> Iterator[Path]:
    """A private, empty folder. Those that killed runs left behind are removed first."""
    root = cache_root()
    for lock in root.glob("learn-*.lock"):
        with suppress(Timeout, PermissionError), _owning(lock.with_suffix("")):
            pass
    folder = root / f"{prefix}-{uuid.uuid4().hex}"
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
