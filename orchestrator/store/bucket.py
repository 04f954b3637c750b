"""Files on S3-compatible storage or GCS, which take their settings from the environment."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import LocalStore, from_url

from orchestrator.store.places import Listed, Place
from workloads.errors import ExpertGateError

THREADS = 8
PATIENCE = timedelta(seconds=20)
BUCKET_REMEDY = "Check the bucket's name, and the keys, region and endpoint in the environment."
FOLDER_REMEDY = "Check its permissions and its free space."


class Bucket:
    """A folder will do too, for files that need not survive a power cut."""

    def __init__(self, root: Place) -> None:
        self.root = root
        with self._reaching():
            self._objects = (
                LocalStore(root, mkdir=True)
                if isinstance(root, Path)
                else from_url(
                    root,
                    retry_config={"max_retries": 5, "retry_timeout": PATIENCE},
                    # Plain HTTP is used only for an endpoint that the user gives as http://.
                    client_options={"allow_http": True, "timeout": timedelta(minutes=10)},
                )
            )

    def read(self, key: str) -> bytes:
        with self._reaching():
            return bytes(self._objects.get(key).bytes())

    def list(self, folder: str) -> list[str]:
        """The names of the files and folders right inside it."""
        with self._reaching():
            found = self._objects.list_with_delimiter(folder or None)
        keys = [*found["common_prefixes"], *(file["path"] for file in found["objects"])]
        return [key.rpartition("/")[2] for key in keys]

    def walk(self, folder: str = "") -> dict[str, Listed]:
        """Every file below it."""
        with self._reaching():
            files = (file for page in self._objects.list(folder or None) for file in page)
            return {file["path"]: Listed(file["size"], file["last_modified"]) for file in files}

    def create(self, key: str, content: bytes) -> bool:
        """Make a file appear whole, unless it exists. Says whether it now has this content."""
        with self._reaching():
            try:
                self._objects.put(key, content, mode="create")
            except AlreadyExistsError:  # it may be our own, if a reply was lost and we tried again
                return self.read(key) == content
        return True

    def write(self, key: str, content: bytes | Path) -> None:
        """Make a file appear whole, in place of any other."""
        with self._reaching():
            self._objects.put(key, content)

    def delete(self, key: str) -> None:
        with self._reaching(), suppress(FileNotFoundError):
            self._objects.delete(key)

    def download(self, files: dict[str, Path]) -> None:
        def fetch(key: str) -> None:
            files[key].parent.mkdir(parents=True, exist_ok=True)
            with self._reaching():
                chunks = self._objects.get(key)
                with files[key].open("wb") as file:
                    file.writelines(chunks)

        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(fetch, files))

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except BaseError as error:
            cause = str(error).partition("\n")[0].rpartition(" - ")[2][:200]
            remedy = FOLDER_REMEDY if isinstance(self.root, Path) else BUCKET_REMEDY
            raise ExpertGateError(f"Cannot use {self.root} ({cause}). {remedy}") from None
