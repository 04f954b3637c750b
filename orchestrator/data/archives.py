"""Unpacks a zip, within limits that are checked before anything is written."""

import io
import zipfile
import zlib
from pathlib import Path

from orchestrator.data.downloads import RemoteFile, check_room
from orchestrator.store.bucket import Bucket
from orchestrator.store.locations import PathOrUrl
from workloads.errors import ExpertGateError, first_line
from workloads.reading.files import entries

MAX_INDEX_BYTES = 32 << 20
BUFFER_BYTES = 1 << 20
MAX_GROWTH = 100
ALWAYS_ALLOWED_BYTES = 1 << 30
UNPACK = "Unpack it yourself, and give the folder."


class _Bounded(io.BufferedReader):
    """zipfile reads an archive's index in one call, and keeps ten times its size in memory."""

    origin: PathOrUrl

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > MAX_INDEX_BYTES:
            raise ExpertGateError(
                f"{self.origin} lists too many files: over {MAX_INDEX_BYTES >> 20} MiB of names. "
                f"{UNPACK}"
            )
        return super().read(size)


def unpack(path: PathOrUrl, folder: Path) -> Path:
    """Gives the folder that the zip stands for: `birds.zip` may hold `birds/`, or its contents.

    A zip in a bucket is read in place, so that only its contents take room here.
    """
    try:
        with _open(path) as file, zipfile.ZipFile(file, metadata_encoding="utf-8") as archive:
            _check(path, file.seek(0, io.SEEK_END), archive.infolist(), folder)
            for member in sorted(archive.infolist(), key=lambda member: member.header_offset):
                member.filename = member.filename.replace("\\", "/")  # as PowerShell writes them
                archive.extract(member, folder)  # drops any ".." or root, and makes no links
    except UnicodeDecodeError:
        raise ExpertGateError(f"{path} has file names that are not UTF-8. {UNPACK}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, NotImplementedError) as error:
        raise ExpertGateError(
            f"{path} cannot be unpacked ({first_line(error)}). Replace it with an undamaged copy."
        ) from None
    match entries(folder):
        case [only] if only.is_dir() and only.name == Path(path).stem:
            return Path(only)
    return folder


def _open(path: PathOrUrl) -> _Bounded:
    if isinstance(path, Path):
        file = _Bounded(io.FileIO(path))
    else:
        parent, _, name = path.rpartition("/")
        file = _Bounded(RemoteFile(Bucket(parent), name), BUFFER_BYTES)
    file.origin = path
    return file


def _check(path: PathOrUrl, packed: int, members: list[zipfile.ZipInfo], folder: Path) -> None:
    """zipfile holds a deflated member to its declared size, but not one of another method."""
    for member in members:
        if member.flag_bits & 1:
            raise ExpertGateError(f"{path} needs a password. {UNPACK}")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ExpertGateError(f"{path} is compressed by a method other than deflate. {UNPACK}")
    size = sum(member.file_size for member in members)
    if size > max(ALWAYS_ALLOWED_BYTES, MAX_GROWTH * packed):
        raise ExpertGateError(
            f"{path} would unpack to {size >> 20:,} MiB, over {MAX_GROWTH} times its size. {UNPACK}"
        )
    check_room(f"{path} would unpack to", size, folder)
