"""Brings data that is in a bucket onto this machine's disk, for the length of a command."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from orchestrator.progress import Progress, begin
from orchestrator.scratch import scratch_folder
from orchestrator.store.bucket import Bucket
from orchestrator.store.places import is_remote, resolve
from workloads.errors import ExpertGateError


class Staging:
    """Workloads read only paths, so every layout that works on a disk works in a bucket."""

    def __init__(self, cleanup: ExitStack, progress: Progress) -> None:
        self._cleanup, self._progress = cleanup, progress
        self._origins: dict[str, str] = {}

    def local(self, data: Any) -> Any:
        """A copy's path, if it is a bucket's URL; else, the data itself."""
        if not is_remote(data):
            return data
        begin(self._progress, f"downloading {data}")
        scheme, _, rest = str(resolve(data)).partition("://")
        name, _, key = rest.partition("/")
        bucket, folder = Bucket(f"{scheme}://{name}"), self._cleanup.enter_context(scratch_folder())
        self._origins[f"{folder}/"] = f"{scheme}://"
        keys = set(bucket.walk(key)) or {key}
        # Some tools mark a folder with an empty object of its name.
        keys -= {str(parent) for each in keys for parent in Path(each).parents}
        files = {each: folder / name / each for each in keys if ".." not in Path(each).parts}
        with suppress(FileNotFoundError):
            bucket.download(files)
            return folder / name / key
        raise ExpertGateError(f"{data} does not exist. Check the address.")

    def original(self, text: str) -> str:
        """The text, with each copy called by its URL."""
        for copy, origin in self._origins.items():
            text = text.replace(copy, origin)
        return text


@contextmanager
def staged(progress: Progress) -> Iterator[Staging]:
    with ExitStack() as cleanup:
        staging = Staging(cleanup, progress)
        try:
            yield staging
        except ExpertGateError as error:
            raise ExpertGateError(staging.original(str(error))) from None
