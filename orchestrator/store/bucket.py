"""Files on S3-compatible storage or GCS, which take their settings from the environment."""

import builtins
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from obstore.exceptions import AlreadyExistsError, BaseError, GenericError
from obstore.store import LocalStore, ObjectStore, from_url

from orchestrator.store.locations import FileInfo, PathOrUrl
from workloads.errors import ExpertGateError

RETRY_TIMEOUT = timedelta(seconds=20)
READ_TIMEOUT = timedelta(seconds=30)
"""It covers a reply's whole body, so a long read is cut off and resumed many times."""
WRITE_TIMEOUT = timedelta(hours=1)
CHUNK_BYTES = 64 << 10
CREATE_PAUSES = (0.1, 0.3, 1, 3, 10)
"""The seconds between tries of a write that neither landed nor lost to another."""
BUCKET_REMEDY = "Check the bucket's name, and the keys, region and endpoint in the environment."
FOLDER_REMEDY = "Check its permissions and its free space."


class Bucket:
    """Files under a URL prefix. It also takes a local folder, but does not sync it to disk."""

    def __init__(self, root: PathOrUrl) -> None:
        self.root = root
        self._objects, self._writer = self._connect(READ_TIMEOUT), self._connect(WRITE_TIMEOUT)

    def read(self, key: str) -> bytes:
        """Return a file's content, or raise FileNotFoundError."""
        return b"".join(self.stream(key))

    def stream(
        self, key: str, start: int = 0, end: int | None = None, etag: str | None = None
    ) -> Iterator[bytes]:
        """Yield a file, or a range of the version with this ETag, in chunks.

        A read that is cut off resumes where it stopped, as long as each try gets further.
        """
        with self._translating_errors():
            while start != end:
                began = start
                options: Any = {} if end is None else {"range": (start, end), "if_match": etag}
                reply = self._objects.get(key, options=options)
                end, etag = reply.range[1], reply.meta["e_tag"]
                try:
                    for chunk in reply.stream(CHUNK_BYTES):
                        start += len(chunk)
                        yield bytes(chunk)
                    return
                except GenericError:
                    if start == began:
                        raise

    def info(self, key: str) -> FileInfo:
        """Return a file's size and time, or raise FileNotFoundError."""
        with self._translating_errors():
            return _info(self._objects.head(key))

    def list(self, folder: str) -> list[str]:
        """Return the names of the files and folders directly inside a folder."""
        with self._translating_errors():
            found = self._objects.list_with_delimiter(folder or None)
        keys = [*found["common_prefixes"], *(file["path"] for file in found["objects"])]
        return [key.rpartition("/")[2] for key in keys if key != folder]  # not its own marker

    def list_after(self, folder: str, start: str) -> builtins.list[str]:
        """Return the names of a folder's files that sort after `start`, and list no others."""
        with self._translating_errors():
            pages = self._objects.list(folder, offset=f"{folder}/{start}" if start else None)
            return [file["path"].removeprefix(f"{folder}/") for page in pages for file in page]

    def walk(self, folder: str = "") -> dict[str, FileInfo]:
        """Return the size and time of every file below a folder, by key.

        S3's console marks a folder with an empty object. That of an empty folder looks like a file.
        """
        with self._translating_errors():
            pages = self._objects.list(folder or None)
            files = {file["path"]: _info(file) for page in pages for file in page}
        parents = {key.rpartition("/")[0] for key in files} | {folder}
        return {key: info for key, info in files.items() if info.size or key not in parents}

    def create(self, key: str, content: bytes) -> bool:
        """Write a file atomically unless it exists. Returns whether it now has this content."""
        pauses = iter(CREATE_PAUSES)
        with self._translating_errors():
            while True:
                try:
                    self._writer.put(key, content, mode="create")
                    return True
                except (AlreadyExistsError, GenericError):
                    # S3's 409 may mean only that another write was under way, and a reply may be
                    # lost after ours has landed. Only the file itself tells which has happened.
                    with suppress(FileNotFoundError):
                        return self.read(key) == content
                    if (pause := next(pauses, None)) is None:
                        raise
                time.sleep(pause)

    def write(self, key: str, content: bytes | Path) -> None:
        """Write a file atomically, replacing any other."""
        with self._translating_errors():
            self._writer.put(key, content)

    def delete(self, key: str) -> None:
        """Delete a file, if it exists."""
        with self._translating_errors(), suppress(FileNotFoundError):
            self._objects.delete(key)

    def _connect(self, timeout: timedelta) -> ObjectStore:
        with self._translating_errors():
            if isinstance(self.root, Path):
                return LocalStore(self.root, mkdir=True)
            return from_url(
                self.root,
                retry_config={"max_retries": 5, "retry_timeout": RETRY_TIMEOUT},
                # Plain HTTP is used only for an endpoint that the user gives as http://.
                client_options={"allow_http": True, "timeout": timeout},
            )

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseError as error:
            remedy = FOLDER_REMEDY if isinstance(self.root, Path) else BUCKET_REMEDY
            raise ExpertGateError(
                f"Cannot use {self.root} ({_cause(str(error))}). {remedy}", "storage_error"
            ) from None


def _info(meta: Any) -> FileInfo:
    return FileInfo(meta["size"], meta["last_modified"], meta["e_tag"])


def _cause(error: str) -> str:
    """Return the status, code and message of a server's XML reply, or else the client's reason."""
    patterns = (r"status code: (\d{3})", "<Code>([^<]+)", "<Message>([^<]+)")
    status, code, message = (found[1] if (found := re.search(p, error)) else "" for p in patterns)
    if code:
        return f"{status} {code}: {message}".strip(" :.")[:200]
    return error.partition("\n")[0].rpartition(" - ")[2][:200]
