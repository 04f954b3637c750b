"""Transfers a task's cache to workers on other nodes, which share no disk with this one."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import ray

from orchestrator.data.downloads import download
from orchestrator.data.scratch import cache_bucket, cache_root, reporting_full_cache, scratch_folder
from orchestrator.runtime.nodes import current_node, on_other_nodes, run_on_node
from orchestrator.store.bucket import Bucket

CHUNK_BYTES = 64 << 20


@dataclass(frozen=True)
class SharedCache:
    """A reference to a cache folder that can be sent to any node."""

    folder: Path
    node: str
    sizes: dict[str, int]
    bucket: str | None
    """Where it has been uploaded, if anywhere. Otherwise workers read it from its node."""

    @contextmanager
    def opened(self) -> Iterator[Path]:
        """Provide the folder for a block or, on another node, a temporary copy of it."""
        if current_node() == self.node:
            with reporting_full_cache():
                yield self.folder
            return
        with scratch_folder(self.folder.name) as copy:
            if self.bucket:
                download(Bucket(self.bucket), "", copy)
            else:
                self._fetch(copy)
            yield copy

    def _fetch(self, copy: Path) -> None:
        for name, size in self.sizes.items():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            with (copy / name).open("wb") as file:
                for start in range(0, size, CHUNK_BYTES):
                    file.write(ray.get(run_on_node(self.node, _chunk, self.folder / name, start)))


@contextmanager
def share_cache(folder: Path) -> Iterator[SharedCache]:
    """Make a folder available for a block. All copies are deleted afterwards, a killed worker's
    too.
    """
    files = filter(Path.is_file, folder.rglob("*"))
    sizes = {str(path.relative_to(folder)): path.stat().st_size for path in files}
    url = f"{root}/{folder.name}" if (root := cache_bucket()) else None
    with ExitStack() as cleanup:
        cleanup.callback(on_other_nodes, _remove_copies, folder.name)
        if url:
            bucket = Bucket(url)
            for name in sizes:
                cleanup.callback(bucket.delete, name)
                bucket.write(name, folder / name)
        yield SharedCache(folder, current_node(), sizes, url)


def _chunk(path: Path, start: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(CHUNK_BYTES)


def _remove_copies(name: str) -> None:
    for copy in cache_root().glob(f"{name}-*/"):
        shutil.rmtree(copy, ignore_errors=True)
