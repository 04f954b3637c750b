"""Files on S3-compatible storage or GCS, which take their settings from the environment."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import LocalStore, from_url

from orchestrator.store.locations import FileInfo, PathOrUrl
from workloads.errors import ExpertGateError

THREADS = 8
RETRY_TIMEOUT = timedelta(seconds=20)
BUCKET_REMEDY = "Check the bucket's name, and the keys, region and endpoint in the environment."
FOLDER_REMEDY = "Check its permissions and its free space."


class Bucket:
    """Files under a URL prefix. It also takes a local folder, but does not sync it to disk."""

    def __init__(self, root: PathOrUrl) -> None:
        self.root = root
        with self._translating_errors():
            self._objects = (
                LocalStore(root, mkdir=True)
                if isinstance(root, Path)
                else from_url(
                    root,
                    retry_config={"max_retries": 5, "retry_timeout": RETRY_TIMEOUT},
                    # Plain HTTP is used only for an endpoint that the user gives as http://.
                    client_options={"allow_http": True, "timeout": timedelta(minutes=10)},
                )
            )

    def read(self, key: str) -> bytes:
        """Return a file's content, or raise FileNotFoundError."""
        with self._translating_errors():
            return bytes(self._objects.get(key).bytes())

    def list(self, folder: str) -> list[str]:
        """Return the names of the files and folders directly inside a folder."""
        with self._translating_errors():
            found = self._objects.list_with_delimiter(folder or None)
        keys = [*found["common_prefixes"], *(file["path"] for file in found["objects"])]
        return [key.rpartition("/")[2] for key in keys]

    def walk(self, folder: str = "") -> dict[str, FileInfo]:
        """Return the size and time of every file below a folder, by key."""
        with self._translating_errors():
            files = (file for page in self._objects.list(folder or None) for file in page)
            return {file["path"]: FileInfo(file["size"], file["last_modified"]) for file in files}

    def create(self, key: str, content: bytes) -> bool:
        """Write a file atomically unless it exists. Returns whether it now has this content."""
        with self._translating_errors():
            try:
                self._objects.put(key, content, mode="create")
            except AlreadyExistsError:  # it may be our own, if a reply was lost and we tried again
                return self.read(key) == content
        return True

    def write(self, key: str, content: bytes | Path) -> None:
        """Write a file atomically, replacing any other."""
        with self._translating_errors():
            self._objects.put(key, content)

    def delete(self, key: str) -> None:
        """Delete a file, if it exists."""
        with self._translating_errors(), suppress(FileNotFoundError):
            self._objects.delete(key)

    def download(self, files: dict[str, Path]) -> None:
        """Download each key to its path, in parallel."""

        def fetch(key: str) -> None:
            files[key].parent.mkdir(parents=True, exist_ok=True)
            with self._translating_errors():
                chunks = self._objects.get(key)
                with files[key].open("wb") as file:
                    file.writelines(chunks)

        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(fetch, files))

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseError as error:
            cause = str(error).partition("\n")[0].rpartition(" - ")[2][:200]
            remedy = FOLDER_REMEDY if isinstance(self.root, Path) else BUCKET_REMEDY
            raise ExpertGateError(
                f"Cannot use {self.root} ({cause}). {remedy}", "storage_error"
            ) from None
