"""Unpacks a zip, within limits that are checked before anything is written."""

import io
import shutil
import zipfile
import zlib
from pathlib import Path

from workloads.errors import ExpertGateError, first_line
from workloads.reading.files import entries

MAX_INDEX_BYTES = 32 << 20
MAX_GROWTH = 100
ALWAYS_ALLOWED_BYTES = 1 << 30
UNPACK = "Unpack it yourself, and give the folder."


class _Bounded(io.FileIO):
    """zipfile reads an archive's index in one call, and keeps ten times its size in memory."""

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > MAX_INDEX_BYTES:
            raise ExpertGateError(
                f"{self.name} lists too many files: over {MAX_INDEX_BYTES >> 20} MiB of names. "
                f"{UNPACK}"
            )
        return super().read(size)


def unpack(path: Path, folder: Path) -> Path:
    """Gives the folder that the zip stands for: `birds.zip` may hold `birds/`, or its contents."""
    try:
        with _Bounded(path) as file, zipfile.ZipFile(file, metadata_encoding="utf-8") as archive:
            _check(path, archive.infolist(), shutil.disk_usage(folder).free)
            for member in archive.infolist():
                member.filename = member.filename.replace("\\", "/")  # as PowerShell writes them
                archive.extract(member, folder)  # drops any ".." or root, and makes no links
    except UnicodeDecodeError:
        raise ExpertGateError(f"{path} has file names that are not UTF-8. {UNPACK}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, NotImplementedError) as error:
        raise ExpertGateError(
            f"{path} cannot be unpacked ({first_line(error)}). Replace it with an undamaged copy."
        ) from None
    match entries(folder):
        case [only] if only.is_dir() and only.name == path.stem:
            return Path(only)
    return folder


def _check(path: Path, members: list[zipfile.ZipInfo], room: int) -> None:
    """zipfile holds a deflated member to its declared size, but not one of another method."""
    for member in members:
        if member.flag_bits & 1:
            raise ExpertGateError(f"{path} needs a password. {UNPACK}")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ExpertGateError(f"{path} is compressed by a method other than deflate. {UNPACK}")
    size = sum(member.file_size for member in members)
    if size > max(ALWAYS_ALLOWED_BYTES, MAX_GROWTH * path.stat().st_size):
        raise ExpertGateError(
            f"{path} would unpack to {size >> 20:,} MiB, over {MAX_GROWTH} times its size. {UNPACK}"
        )
    if size > room:
        raise ExpertGateError(
            f"{path} would unpack to {size >> 20:,} MiB, and the cache has room for "
            f"{room >> 20:,}. Name a larger folder in EXPERTGATE_CACHE.",
            "storage_error",
        )
