"""Disk space for a cache or a download. It holds users' data, so it must not outlast its use."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from orchestrator.store.places import is_remote, resolve
from workloads.errors import ExpertGateError

VARIABLE = "EXPERTGATE_CACHE"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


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
        with naming_the_cache():
            yield folder


@contextmanager
def naming_the_cache() -> Iterator[None]:
    """For a block that writes to the cache: if a disk fills up, say which."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM:
            raise _unusable(error) from None
        raise


def _unusable(error: OSError) -> ExpertGateError:
    return ExpertGateError(
        f"The cache at {cache_root()} cannot be written ({error.strerror}). "
        f"Make room there, or name another folder in {VARIABLE}."
    )


@contextmanager
def _owning(folder: Path, wait: bool = False) -> Iterator[None]:
    lock = folder.with_suffix(".lock")
    with FileLock(lock, blocking=wait):
        try:
            yield
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            lock.unlink(missing_ok=True)
