"""Write-once files in a folder."""

import builtins
import os
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from orchestrator.store.locations import FileInfo
from workloads.errors import ExpertGateError


class Disk:
    """A store's files in a local or mounted folder. It has the same methods as `Bucket`."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def read(self, key: str) -> bytes:
        """Return a file's content, or raise FileNotFoundError."""
        return (self.root / key).read_bytes()

    def list(self, folder: str) -> list[str]:
        """Return the names of the files and folders directly inside a folder."""
        return self.list_after(folder, "")

    def list_after(self, folder: str, start: str) -> builtins.list[str]:
        """Like `list`, for the names that sort after `start`."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return [entry.name for entry in os.scandir(self.root / folder) if entry.name > start]
        return []

    def walk(self) -> dict[str, FileInfo]:
        """Return the size and time of every file in the store's folders, by key."""
        found = {}
        for path in self.root.glob("*/*"):
            with suppress(FileNotFoundError):  # a draft goes as soon as it is whole
                status = path.stat()
                written = datetime.fromtimestamp(status.st_mtime, UTC)
                found[str(path.relative_to(self.root))] = FileInfo(status.st_size, written)
        return found

    def create(self, key: str, content: bytes) -> bool:
        """Write a file atomically and durably unless it exists. Returns whether it was written."""
        try:
            return _create(self.root / key, content)
        except OSError as error:
            raise ExpertGateError(
                f"The store at {self.root} cannot be written ({error.strerror}). "
                "Check its permissions and its free space.",
                "storage_error",
            ) from None

    def delete(self, key: str) -> None:
        """Delete a file, if it exists."""
        (self.root / key).unlink(missing_ok=True)


def _create(path: Path, content: bytes) -> bool:
    _make_folder(path.parent)
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        path.hardlink_to(draft)  # unlike a rename, this fails if the name is taken
    except FileExistsError:
        return False
    finally:
        draft.unlink(missing_ok=True)
        _sync(path.parent)
    return True


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
