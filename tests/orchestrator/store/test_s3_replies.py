"""What AWS's S3 does, and SeaweedFS does not."""

import os
import shutil
from datetime import timedelta

import pytest

from orchestrator import Ensemble, ExpertGateError
from orchestrator.data import downloads
from orchestrator.data.downloads import download
from orchestrator.data.scratch import cache_root
from orchestrator.store import bucket as buckets
from orchestrator.store.bucket import Bucket
from orchestrator.store.store import Store
from tests.faulty_s3 import faithful, faulty_s3, with_folder_markers
from tests.orchestrator.store.operations import add, create
from tests.support import upload

CONFLICT = (409, "ConditionalRequestConflict", "A conflicting operation is in progress.")


def on_each_first_put(answer):
    tried = set()

    def fault(exchange):
        if exchange.command != "PUT" or exchange.path in tried:
            return faithful(exchange)
        tried.add(exchange.path)
        return answer(exchange)

    return fault


@pytest.mark.parametrize(
    "answer",
    [
        pytest.param(lambda put: put.refuse(*CONFLICT), id="conflict"),
        pytest.param(lambda put: put.reset(), id="reset before it lands"),
        pytest.param(lambda put: put.forward() and put.reset(), id="reset after it lands"),
    ],
)
def test_a_commit_lands_once_whatever_its_first_reply(prefix, answer):
    create(prefix)
    with faulty_s3(on_each_first_put(answer)):
        assert add(Store(prefix), "birds").version.number == 1
    assert len(Store(prefix).history()) == 1


def test_a_commit_that_conflicts_with_another_goes_after_it(prefix):
    def fault(exchange):
        if exchange.command == "PUT" and exchange.path.endswith("log/00000001.json"):
            add(rival, "rival")
            return exchange.refuse(*CONFLICT)
        return faithful(exchange)

    rival = create(prefix)
    with faulty_s3(fault):
        assert list(add(Store(prefix), "birds").tasks) == ["rival", "birds"]


def test_a_conflict_that_never_ends_is_reported(prefix, monkeypatch):
    monkeypatch.setattr(buckets, "CREATE_PAUSES", (0, 0))
    with (
        faulty_s3(lambda each: each.refuse(*CONFLICT) if each.body else faithful(each)),
        pytest.raises(ExpertGateError, match="409 ConditionalRequestConflict"),
    ):
        Bucket(prefix).create("log/1", b"a")


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [(403, "AccessDenied", "Access Denied"), (400, "ExpiredToken", "The token has expired")],
)
def test_an_error_shows_the_servers_code(prefix, status, code, message):
    with faulty_s3(lambda exchange: exchange.refuse(status, code, f"{message}.")):
        bucket = Bucket(prefix)
        for call in (bucket.read, bucket.list, bucket.walk, lambda key: bucket.create(key, b"a")):
            with pytest.raises(ExpertGateError, match=rf"\({status} {code}: {message}\)"):
                call("log")


def test_folders_made_in_the_console_change_nothing(learned, data, prefix):
    own = prefix.rpartition("/")[2]
    upload(data / "shapes/test", f"{prefix}/shapes")
    folders = ["new", "old", "old/log", "old/files", "old/keys", "inbox"]
    folders += ["shapes", "shapes/circle", "shapes/circle/v1.0", "shapes/empty", "shapes/empty/too"]
    far = upload(learned, f"{prefix}/old")
    with faulty_s3(with_folder_markers(*(f"{own}/{folder}/" for folder in folders))):
        assert add(create(f"{prefix}/new"), "birds").version.number == 1
        ensemble = Ensemble.open(far)
        assert (ensemble.check()["faults"], ensemble.keys.list()) == ([], [])
        records = ensemble.predict(f"{prefix}/shapes")
    assert [record["label"] for record in records] == [
        record["label"] for record in Ensemble.open(learned).predict(data / "shapes/test")
    ]


@pytest.mark.parametrize(
    "trouble", [{"pause": 0.2}, {"cut_at": 1 << 17}], ids=["slow link", "dropped connections"]
)
def test_a_large_file_arrives_over_a_bad_link(prefix, tmp_path, monkeypatch, trouble):
    Bucket(prefix).write("large", content := os.urandom(3 << 20))
    monkeypatch.setattr(buckets, "READ_TIMEOUT", timedelta(seconds=2))
    monkeypatch.setattr(buckets, "RETRY_TIMEOUT", timedelta(0))  # after which obstore gives up
    monkeypatch.setattr(downloads, "RANGE_BYTES", 1 << 20)
    with faulty_s3(lambda exchange: exchange.reply(*exchange.forward(), **trouble)) as seen:
        download(Bucket(prefix), "", tmp_path)
        ranges = {asked for _, _, asked in seen}
        assert Bucket(prefix).read("large") == content
    assert (tmp_path / "large").read_bytes() == content
    assert ranges > {f"bytes={part << 20}-{(part + 1 << 20) - 1}" for part in range(3)} | {None}


def test_a_file_that_is_replaced_while_it_is_read_is_not_spliced(prefix, monkeypatch):
    def fault(exchange):
        exchange.reply(*exchange.forward(), cut_at=1 << 17)
        direct.write("large", os.urandom(1 << 20))

    (direct := Bucket(prefix)).write("large", bytes(1 << 20))
    monkeypatch.setattr(buckets, "RETRY_TIMEOUT", timedelta(0))
    with faulty_s3(fault), pytest.raises(ExpertGateError, match="412"):
        Bucket(prefix).read("large")


def test_a_zip_in_a_bucket_is_streamed_and_never_stored(
    learned, data, prefix, tmp_path, monkeypatch
):
    def watch(step):
        stored.update(path.suffix for path in cache_root().rglob("*"))

    monkeypatch.setenv("EXPERTGATE_CACHE", str(tmp_path / "cache"))
    shutil.make_archive(tmp_path / "zips" / "shapes", "zip", data / "shapes")
    upload(tmp_path / "zips", prefix)
    stored = set()
    with faulty_s3() as seen:
        records = Ensemble.open(learned, progress=watch).predict(f"{prefix}/shapes.zip/test")
    expected = Ensemble.open(learned).predict(data / "shapes/test")
    assert [(r["input"], r["label"]) for r in records] == [
        (r["input"].replace(str(data / "shapes"), f"{prefix}/shapes.zip"), r["label"])
        for r in expected
    ]
    assert stored & {".png", ".zip"} == {".png"}
    assert len(seen) < 10  # and not one request for each of its 76 files


def test_data_that_the_cache_has_no_room_for_is_refused_before_any_is_fetched(
    prefix, tmp_path, monkeypatch
):
    Bucket(prefix).write("large", bytes(3 << 20))
    usage = shutil.disk_usage(tmp_path)._replace(free=1 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(ExpertGateError, match="takes 3 MiB, and the cache has room for 1"):
        download(Bucket(prefix), "", tmp_path)
    assert not list(tmp_path.iterdir())
