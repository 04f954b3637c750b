import pytest

from orchestrator import Ensemble
from tests.support import eventually, file_of, glyphs, learn_here, shapes
from workloads.base import Data


def answer(predictor, image):
    [record] = predictor.stream(predictor.workload.inputs(Data(image)), reject=False)
    return record["task"], record["label"]


def test_each_kind_of_change_shows_while_a_request_keeps_its_version(live, store):
    [(triangle, _), _] = pairs = shapes(1)
    first, ensemble = live.predictor, Ensemble.open(store.root)
    renamed = [(image, label.upper()) for image, label in shapes(30)]
    learn_here(store.root, "shapes", renamed, depth=0, replace=True)
    live.refresh()
    assert answer(live.predictor, triangle) == ("shapes", "TRIANGLE")
    ensemble.remove("shapes")
    live.refresh()
    assert "shapes" not in {answer(live.predictor, image)[0] for image, _ in pairs}
    assert answer(first, triangle) == ("shapes", "triangle")
    ensemble.rollback(3)
    live.refresh()
    assert (live.version, answer(live.predictor, triangle)) == (6, ("shapes", "triangle"))


@pytest.mark.parametrize("part", ["gate", "expert", "entry"])
def test_a_damaged_version_is_reported_and_the_old_one_serves_until_it_is_mended(live, store, part):
    task = learn_here(store.root, "letters", glyphs("KW", 6), depth=0)
    file = store.root / "log/00000004.json" if part == "entry" else file_of(store.root, task, part)
    sound = file.read_bytes()
    file.write_bytes(sound[:-9])
    live.refresh()
    assert file.name in live.problem
    assert (live.version, answer(live.predictor, shapes(1)[0][0])) == (3, ("shapes", "triangle"))
    file.write_bytes(sound)
    live.refresh()
    assert (live.version, live.problem) == (4, None)


def test_a_damaged_task_can_be_removed_to_let_the_server_move_on(live, store):
    file_of(store.root, learn_here(store.root, "letters", glyphs("KW", 6), depth=0)).unlink()
    live.refresh()
    assert "is missing" in live.problem
    Ensemble.open(store.root).remove("letters")
    live.refresh()
    assert (live.version, live.problem) == (5, None)


@pytest.mark.parametrize("part", ["gate", "expert"])
def test_damage_to_the_served_version_is_found_before_any_request_needs_the_file(live, store, part):
    def faults():
        live.damage.check(live.predictor.snapshot)
        return " ".join(live.damage.faults.values())

    file = file_of(store.root, store.snapshot().task("digits"), part)
    sound = file.read_bytes()
    assert not faults()
    file.write_bytes(sound[:-9])
    eventually(lambda: "Task 'digits'" in faults(), pause=0.05)
    file.write_bytes(sound)
    eventually(lambda: not faults(), pause=0.05)
