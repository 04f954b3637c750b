"""Brings data that is in a bucket or a zip onto this machine's disk, for one command."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any

from orchestrator.archives import unpack
from orchestrator.data import ReadOptions
from orchestrator.progress import Progress, begin
from orchestrator.scratch import scratch_folder
from orchestrator.store.bucket import Bucket
from orchestrator.store.places import is_remote, resolve
from workloads.base import Data, Workload
from workloads.errors import ExpertGateError


class Staging:
    """Workloads read only paths, so every layout that works on a disk works in those too."""

    def __init__(self, cleanup: ExitStack, progress: Progress, options: ReadOptions) -> None:
        self._cleanup, self._progress, self._options = cleanup, progress, options
        self._origins: dict[str, str] = {}
        self._images = Path(self._on_disk(options.images)).expanduser() if options.images else None

    def local(self, source: Any, skip_unreadable: bool = False) -> Data:
        options = self._options
        return Data(
            self._on_disk(source),
            options.columns or {},
            skip_unreadable,
            options.exclude,
            options.as_class,
            self._images,
        )

    def original(self, text: str) -> str:
        """The text, with each copy called by the name that the user knows."""
        for copy, origin in reversed(self._origins.items()):
            text = text.replace(copy, origin)
        return text

    def _on_disk(self, source: Any) -> Any:
        if is_remote(source):
            source = self._download(source)
        if isinstance(source, str | PathLike):
            path = Path(source).expanduser()
            for archive in (path, *path.parents):
                if archive.suffix.lower() == ".zip" and archive.is_file():
                    return self._unpack(archive, path.relative_to(archive))
        return source

    def _download(self, url: str) -> Path:
        begin(self._progress, f"downloading {url}")
        scheme, _, rest = str(resolve(url)).partition("://")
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
        raise ExpertGateError(f"{url} does not exist. Check the address.")

    def _unpack(self, path: Path, inside: Path) -> Path:
        """Gives the zip's data or, as messages name its parts, a path that goes on inside it."""
        begin(self._progress, f"unpacking {self.original(str(path))}")
        folder = self._cleanup.enter_context(scratch_folder())
        self._origins[str(folder)] = str(path)
        top = unpack(path, folder)
        return folder / inside if inside.parts else top


@contextmanager
def staged(workload: type[Workload], options: ReadOptions, progress: Progress) -> Iterator[Staging]:
    options.check_heeded(workload)
    with ExitStack() as cleanup:
        staging = Staging(cleanup, progress, options)
        try:
            yield staging
        except ExpertGateError as error:
            raise ExpertGateError(staging.original(str(error))) from None
