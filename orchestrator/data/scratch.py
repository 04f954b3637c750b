"""Scratch space for caches and downloads. It holds users' data, so it is deleted after use."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from orchestrator.store.locations import is_remote, resolve
from workloads.errors import ExpertGateError

CACHE_VARIABLE = "EXPERTGATE_CACHE"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def cache_bucket() -> str | None:
    """Return the bucket for caches and checkpoints, if the user named one."""
    return str(resolve(named)) if is_remote(named := os.environ.get(CACHE_VARIABLE, "")) else None


def cache_root() -> Path:
    """Return the local folder for scratch space."""
    # Not the temporary folder, which is often held in memory.
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    named = None if cache_bucket() else os.environ.get(CACHE_VARIABLE)
    return Path(named or home / "expertgate").expanduser().resolve()


@contextmanager
def scratch_folder(prefix: str = "learn") -> Iterator[Path]:
    """Provide a private, empty folder for a block. Those left by killed runs are removed."""
    root = cache_root()
    folder = root / f"{prefix}-{uuid.uuid4().hex}"
    with ExitStack() as stack:
        try:
            for lock in root.glob("learn-*.lock"):
                with suppress(Timeout, PermissionError), _owning(lock.with_suffix("")):
                    pass
            stack.enter_context(_owning(folder, wait=True))
            folder.mkdir(mode=0o700)
        except OSError as error:
            raise _unusable(error) from None
        with reporting_full_cache():
            yield folder


@contextmanager
def reporting_full_cache() -> Iterator[None]:
    """Turn a disk-full error in a block into a message that names the cache."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM:
            raise _unusable(error) from None
        raise


def _unusable(error: OSError) -> ExpertGateError:
    return ExpertGateError(
        f"The cache at {cache_root()} cannot be written ({error.strerror}). "
        f"Make room there, or name another folder in {CACHE_VARIABLE}.",
        "storage_error",
    )


@contextmanager
def _owning(folder: Path, wait: bool = False) -> Iterator[None]:
    """Hold a folder's lock for a block, then delete the folder."""
    lock = folder.with_suffix(".lock")
    with FileLock(lock, blocking=wait):
        try:
            yield
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            lock.unlink(missing_ok=True)
