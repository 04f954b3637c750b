import shutil
import struct
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest
from PIL import Image

from orchestrator import Ensemble, ExpertGateError
from orchestrator.data import archives
from orchestrator.data.archives import MAX_INDEX_BYTES, unpack
from orchestrator.data.scratch import cache_root, scratch_folder
from tests.workloads.classification.layouts import BY_NAME, CLASSES, PNG, read

PETS = dict.fromkeys(CLASSES, PNG)


def zipped(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def patched(path, marker, offset, number):
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, content.rindex(marker) + offset, number)
    path.write_bytes(content)
    return path


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.mark.parametrize(("top", "slash"), [("", "/"), ("My shapes/", "/"), ("", "\\")])
def test_a_zip_gives_what_its_folder_does(learned, data, tmp_path, monkeypatch, top, slash):
    monkeypatch.setenv("EXPERTGATE_CACHE", str(tmp_path / "cache"))
    root, ensemble = data / "shapes", Ensemble.open(learned)
    files = {
        top + slash.join(p.relative_to(root).parts): p.read_bytes() for p in root.rglob("*.png")
    }
    path = zipped(tmp_path / "shapes.ZIP", files | {"__MACOSX/._x.png": b""})
    assert ensemble.evaluate(path) == ensemble.evaluate(root)
    assert ensemble.predict(path)[0]["input"] == f"{path}/{top}test/circle/10.png"
    assert not list(cache_root().iterdir())


def test_a_zip_of_a_lone_split_keeps_its_name(tmp_path, folder):
    assert unpack(zipped(tmp_path / "x.zip", {"train/a/1.png": b""}), folder) == folder


def test_a_zip_stands_for_the_folder_of_its_own_name(tmp_path, folder):
    assert (
        unpack(zipped(tmp_path / "train.zip", {"train/a/1.png": b""}), folder) == folder / "train"
    )


def test_a_name_without_the_utf8_flag_is_read_as_a_mac_wrote_it(tmp_path, folder):
    path = zipped(tmp_path / "x.zip", {"cafEE/1.png": b""})
    path.write_bytes(path.read_bytes().replace(b"EE", "é".encode()))
    assert (unpack(path, folder) / "café").is_dir()


def test_no_member_lands_outside_the_folder(tmp_path, folder):
    link = zipfile.ZipInfo("link")
    link.external_attr = 0o120777 << 16
    names = ["../up", "..\\back", f"{tmp_path}/rooted", link]
    unpack(path := zipped(tmp_path / "x.zip", dict.fromkeys(names, b"..")), folder)
    assert set(tmp_path.iterdir()) == {path, folder}
    assert not (folder / "link").is_symlink()


def test_a_member_that_understates_its_size_is_held_to_it(tmp_path, folder):
    path = patched(zipped(tmp_path / "x.zip", {"a": bytes(10**7)}), b"PK\1\2", 24, 100)
    with pytest.raises(ExpertGateError, match="cannot be unpacked"):
        unpack(path, folder)
    assert (folder / "a").stat().st_size <= 100


@pytest.mark.parametrize(
    "cause", ["too many files", "not UTF-8", "password", "other than deflate", "times its size"]
)
def test_a_refused_zip_is_read_once_it_is_unpacked(tmp_path, folder, monkeypatch, cause):
    method = zipfile.ZIP_BZIP2 if cause == "other than deflate" else zipfile.ZIP_DEFLATED
    path = zipped(tmp_path / "x.zip", PETS | {"EE.md": bytes(10**7)}, method)
    with monkeypatch.context() as patch:
        match cause:
            case "too many files":
                patch.setattr(archives, "MAX_INDEX_BYTES", 100)
            case "not UTF-8":
                path.write_bytes(path.read_bytes().replace(b"EE.md", b"\xe9\xe9.md"))
            case "password":
                patched(path, b"PK\1\2", 8, 1)
            case "times its size":
                patch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 0)
        with pytest.raises(ExpertGateError, match=f"{cause}.*Unpack it yourself"):
            unpack(path, folder)
    with zipfile.ZipFile(path) as archive:
        archive.extractall(tmp_path / "by hand", PETS)
    assert read(tmp_path / "by hand") == BY_NAME


def test_a_damaged_zip_is_read_once_it_is_replaced(tmp_path, folder):
    path = zipped(tmp_path / "x.zip", PETS)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ExpertGateError, match="Replace it with an undamaged copy"):
        unpack(path, folder)
    assert read(unpack(zipped(path, PETS), folder)) == BY_NAME


def test_a_zip_that_overfills_the_cache_is_read_with_a_larger_one(tmp_path, monkeypatch):
    def usage(path):
        return SimpleNamespace(free=10**6 if tmp_path / "large" in path.parents else 0)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    path = zipped(tmp_path / "x.zip", PETS)
    with scratch_folder() as small, pytest.raises(ExpertGateError, match="in EXPERTGATE_CACHE"):
        unpack(path, small)
    monkeypatch.setenv("EXPERTGATE_CACHE", str(tmp_path / "large"))
    with scratch_folder() as large:
        assert read(unpack(path, large)) == BY_NAME


CAPPED = """
import resource, sys
from pathlib import Path
import psutil
from orchestrator import ExpertGateError
from orchestrator.data.archives import unpack
from workloads.reading.images import to_pixels
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (24 << 20),) * 2)
for path in map(Path, sys.argv[1:]):
    try:
        unpack(path, path.parent / "out") if path.suffix == ".zip" else to_pixels(path, 8)
    except ExpertGateError as error:
        print(error)
"""


def test_what_is_past_a_limit_is_refused_under_a_memory_cap(tmp_path, folder):
    one = {"a": b"a"}
    (crowded := tmp_path / "crowded.zip").write_bytes(bytes(MAX_INDEX_BYTES + 1))
    crowded.write_bytes(crowded.read_bytes() + zipped(tmp_path / "none.zip", {}).read_bytes())
    Image.new("1", (12_000, 12_000)).save(vast := tmp_path / "vast.png")
    cases = {
        patched(zipped(tmp_path / "bomb.zip", one), b"PK\1\2", 24, 3 << 30): "100 times its size",
        patched(zipped(tmp_path / "locked.zip", one), b"PK\1\2", 8, 1): "password",
        zipped(tmp_path / "bzip.zip", one, zipfile.ZIP_BZIP2): "other than deflate",
        patched(crowded, b"PK\5\6", 12, MAX_INDEX_BYTES + 1): "too many files",
        vast: "80 megapixels",
    }
    command = [sys.executable, "-c", CAPPED, *cases]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    for cause, line in zip(cases.values(), lines, strict=True):
        assert cause in line
    assert not list(folder.iterdir())
