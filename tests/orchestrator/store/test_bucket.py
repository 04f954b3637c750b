from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator import Ensemble, ExpertGateError
from orchestrator.data.scratch import cache_root
from orchestrator.store.bucket import Bucket
from orchestrator.store.store import Store
from tests.orchestrator.store.operations import add, create
from tests.support import upload


def test_writers_at_once_all_land(prefix):
    watcher, names = create(prefix), [f"task {number}" for number in range(12)]
    with ThreadPoolExecutor(6) as pool:
        versions = pool.map(lambda name: add(Store(prefix), name).version.number, names)
    assert sorted(versions) == list(range(1, 13))
    assert set(watcher.snapshot().tasks) == set(Store(f"{prefix}/").snapshot().tasks) == set(names)


def test_a_file_is_never_overwritten_and_a_repeated_write_is_known_as_ours(prefix):
    bucket = Bucket(prefix)
    assert [bucket.create("log/1", text) for text in (b"a", b"b", b"a")] == [True, False, True]
    assert bucket.read("log/1") == b"a"


def test_a_store_is_not_made_among_other_files(prefix):
    Bucket(prefix).write("photos/1.jpg", b"")
    with pytest.raises(ExpertGateError, match="is not a store"):
        create(prefix)


def test_a_wrong_key_or_scheme_is_explained(prefix, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(ExpertGateError, match=r"Cannot use s3://.*403.*keys"):
        Store(prefix)
    with pytest.raises(ExpertGateError, match="s3:// or gs://"):
        Store("https://example.com/store")


def test_a_store_and_data_in_a_bucket_answer_as_they_do_on_a_disk(
    learned, data, prefix, tmp_path, monkeypatch
):
    monkeypatch.setenv("EXPERTGATE_CACHE", str(tmp_path))
    far, near = Ensemble.open(upload(learned, f"{prefix}/store")), Ensemble.open(learned)
    test = upload(data / "shapes/test", f"{prefix}/shapes/test")
    assert far.evaluate(f"{prefix}/shapes/") == near.evaluate(data / "shapes")

    *found, one, absent = far.predict(test, f"{test}/circle/8.png", f"{test}/circ")
    expected = near.predict(data / "shapes/test")
    assert [(r["input"], r["label"]) for r in found] == [
        (r["input"].replace(str(data), prefix), r["label"]) for r in expected
    ]
    assert (one["input"], one["label"]) == (f"{test}/circle/8.png", "circle")
    assert absent["error"].startswith(f"{test}/circ does not exist")

    Bucket(test).write("circle/bad.png", b"junk")
    with pytest.raises(ExpertGateError, match=f"{test}/circle/bad.png: This is not an image"):
        far.learn(f"again={test}")
    assert not list(cache_root().iterdir())
