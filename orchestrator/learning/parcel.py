"""Takes a task's cache to workers on other nodes, with no disk in common."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import ray

from orchestrator.runtime.nodes import errand, here, on_other_nodes
from orchestrator.scratch import cache_bucket, cache_root, naming_the_cache, scratch_folder
from orchestrator.store.bucket import Bucket

CHUNK_BYTES = 64 << 20


@dataclass(frozen=True)
class Parcel:
    folder: Path
    node: str
    sizes: dict[str, int]
    bucket: str | None
    """Where it has been uploaded, if anywhere. Otherwise workers read it from its node."""

    @contextmanager
    def opened(self) -> Iterator[Path]:
        """The folder or, on another node, a copy."""
        if here() == self.node:
            with naming_the_cache():
                yield self.folder
            return
        with scratch_folder(self.folder.name) as copy:
            if self.bucket:
                Bucket(self.bucket).download({name: copy / name for name in self.sizes})
            else:
                self._fetch(copy)
            yield copy

    def _fetch(self, copy: Path) -> None:
        for name, size in self.sizes.items():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            with (copy / name).open("wb") as file:
                for start in range(0, size, CHUNK_BYTES):
                    file.write(ray.get(errand(self.node, _chunk, self.folder / name, start)))


@contextmanager
def sent(folder: Path) -> Iterator[Parcel]:
    """Copies hold training data, so they go when the block ends, a killed worker's too."""
    files = filter(Path.is_file, folder.rglob("*"))
    sizes = {str(path.relative_to(folder)): path.stat().st_size for path in files}
    place = f"{root}/{folder.name}" if (root := cache_bucket()) else None
    with ExitStack() as cleanup:
        cleanup.callback(on_other_nodes, _remove_copies, folder.name)
        if place:
            bucket = Bucket(place)
            for name in sizes:
                cleanup.callback(bucket.delete, name)
                bucket.write(name, folder / name)
        yield Parcel(folder, here(), sizes, place)


def _chunk(path: Path, start: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(CHUNK_BYTES)


def _remove_copies(name: str) -> None:
    for copy in cache_root().glob(f"{name}-*/"):
        shutil.rmtree(copy, ignore_errors=True)
