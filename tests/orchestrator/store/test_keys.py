import shutil

import pytest

from orchestrator import Ensemble, ExpertGateError
from orchestrator.store.keys import KeyRing
from tests.orchestrator.store.operations import add, age, create, gc


@pytest.fixture(params=["disk", "bucket"])
def store(request, tmp_path):
    return create(tmp_path if request.param == "disk" else request.getfixturevalue("prefix"))


def test_a_key_works_until_it_is_revoked_and_no_rollback_revives_it(store):
    keys, ring = Ensemble.open(store.root).keys, KeyRing(store.files)
    assert not ring.is_required
    made, other = keys.add("acme"), keys.add("zenith")
    add(store, "a")
    ring.refresh()
    assert ring.find(made["key"].encode()).namespace == "acme"
    assert ring.find(made["key"][:-1].encode()) is None
    assert keys.revoke(made["id"])["revoked"]
    for namespace in ("default", "acme"):
        store.in_namespace(namespace).rollback(0)
    ring.refresh()
    assert ring.find(made["key"].encode()) is None
    assert {key["id"]: key["revoked"] for key in keys.list()} == {
        made["id"]: True,
        other["id"]: False,
    }
    keys.revoke(other["id"])
    assert KeyRing(store.files).is_required


def test_the_store_holds_no_key_and_gc_deletes_none(tmp_path):
    store = create(tmp_path)
    secret = Ensemble.open(tmp_path).keys.add("acme")["key"]
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        assert secret[-20:].encode() not in bytes(path) + path.read_bytes()
    age(tmp_path)
    gc(store)
    assert KeyRing(store.files).find(secret.encode())


def test_a_server_that_loses_sight_of_the_keys_stays_closed(tmp_path):
    store = create(tmp_path)
    secret = Ensemble.open(tmp_path).keys.add()["key"]
    ring = KeyRing(store.files)
    shutil.rmtree(tmp_path / "keys")
    ring.refresh()
    assert (ring.is_required, ring.find(secret.encode())) == (True, None)


def test_an_unknown_id_is_refused_without_being_repeated(tmp_path):
    create(tmp_path)
    keys = Ensemble.open(tmp_path).keys
    secret = keys.add()["key"]
    with pytest.raises(ExpertGateError, match="no key with that id") as refusal:
        keys.revoke(secret)
    assert secret not in str(refusal.value)
