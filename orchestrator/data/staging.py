"""Brings data that is in a bucket or a zip onto this machine's disk, for one command."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any

from orchestrator.data.archives import unpack
from orchestrator.data.downloads import download
from orchestrator.data.scratch import scratch_folder
from orchestrator.progress import Progress, begin
from orchestrator.store.bucket import Bucket
from orchestrator.store.locations import PathOrUrl, is_remote, resolve
from workloads.base import Data, Sample, Workload
from workloads.errors import ExpertGateError
from workloads.settings import Names, Settings
from workloads.spelling import option


class ReadOptions(Settings):
    """A user's options for reading data. `workloads.base.Data` explains each."""

    columns: dict[str, str] | None = None
    exclude: Names = ()
    as_class: Names = ()
    images: str | Path | None = None

    def check_supported(self, workload: type[Workload]) -> None:
        """Raise if an option is given that the workload would ignore."""
        for name in ("exclude", "as_class", "images"):
            if getattr(self, name) and name not in workload.layout_options:
                raise ExpertGateError(
                    f"This workload has no use for {option(name)}. Leave it out.", "invalid_option"
                )


class Staging:
    """Downloads and unpacks data into scratch space, so that workloads read only local paths."""

    def __init__(self, cleanup: ExitStack, progress: Progress, options: ReadOptions) -> None:
        self._cleanup, self._progress, self._options = cleanup, progress, options
        self._origins: dict[str, str] = {}
        self._copies: dict[str | PathLike[str], Any] = {}
        self._images = Path(self._on_disk(options.images)).expanduser() if options.images else None

    def local(self, source: Any, skip_unreadable: bool = False) -> Data:
        """Return a source as Data that a workload can read."""
        options = self._options
        return Data(
            self._on_disk(source),
            options.columns or {},
            skip_unreadable,
            options.exclude,
            options.as_class,
            self._images,
        )

    def inputs(self, workload: type[Workload], sources: Iterable[Any]) -> Iterator[Sample]:
        """Yield the inputs in each source. One that cannot be read counts as one failing input."""
        for source in sources:
            try:
                yield from workload.inputs(self.local(source))
            except ExpertGateError as error:
                name = str(source) if isinstance(source, str | PathLike) else type(source).__name__
                yield Sample.failing(name, error)

    def original(self, text: str) -> str:
        """Replace each scratch path in a text by the URL or zip that the user gave."""
        for copy, origin in reversed(self._origins.items()):
            text = text.replace(copy, origin)
        return text

    def _on_disk(self, source: Any) -> Any:
        if not isinstance(source, str | PathLike):
            return source
        if source not in self._copies:
            self._copies[source] = self._copy(source)
        return self._copies[source]

    def _copy(self, source: str | PathLike[str]) -> str | PathLike[str]:
        if is_remote(source):
            return self._fetch(str(resolve(source)))
        path = Path(source).expanduser()
        for archive in (path, *path.parents):
            if archive.suffix.lower() == ".zip" and archive.is_file():
                return self._unpack(archive, path.relative_to(archive))
        return source

    def _fetch(self, url: str) -> Path:
        scheme, _, rest = url.partition("://")
        name, _, key = rest.partition("/")
        bucket = Bucket(f"{scheme}://{name}")
        for archive in (Path(key), *Path(key).parents):
            if archive.suffix.lower() == ".zip":
                with suppress(FileNotFoundError):  # it may be a folder's name
                    bucket.info(str(archive))
                    return self._unpack(f"{bucket.root}/{archive}", Path(key).relative_to(archive))
        folder = self._cleanup.enter_context(scratch_folder())
        self._origins[f"{folder}/"] = f"{scheme}://"
        (copy := folder / name).mkdir()
        with suppress(FileNotFoundError):
            download(bucket, key, copy, self._progress)
            return copy / key
        raise ExpertGateError(f"{url} does not exist. Check the address.")

    def _unpack(self, path: PathOrUrl, inside: Path) -> Path:
        """Unpack a zip, and return the path of its data or of a part `inside` it."""
        begin(self._progress, f"unpacking {path}")
        folder = self._cleanup.enter_context(scratch_folder())
        self._origins[str(folder)] = str(path)
        top = unpack(path, folder)
        return folder / inside if inside.parts else top


@contextmanager
def staged(workload: type[Workload], options: ReadOptions, progress: Progress) -> Iterator[Staging]:
    """Provide a Staging for a block, and delete its copies afterwards."""
    options.check_supported(workload)
    with ExitStack() as cleanup:
        staging = Staging(cleanup, progress, options)
        try:
            yield staging
        except ExpertGateError as error:
            raise ExpertGateError(staging.original(str(error)), error.code) from None
