import pytest

from orchestrator import Ensemble
from orchestrator.inference.options import PredictOptions
from tests.support import agree, eventually, file_of, glyphs, learn_here, shapes
from workloads.base import Data


def version(watcher):
    return watcher.predictor().snapshot.version.number


def answer(predictor, image):
    [record] = predictor.stream(
        predictor.workload.inputs(Data(image)), PredictOptions(reject=False)
    )
    return record["task"], record["label"]


def test_each_kind_of_change_shows_while_a_request_keeps_its_version(watcher, store):
    [(triangle, _), _] = pairs = shapes(1)
    first, ensemble = watcher.predictor(), Ensemble.open(store.root)
    renamed = [(image, label.upper()) for image, label in shapes(30)]
    learn_here(store.root, "shapes", renamed, agree, depth=0, replace=True)
    watcher.refresh()
    assert answer(watcher.predictor(), triangle) == ("shapes", "TRIANGLE")
    ensemble.remove("shapes")
    watcher.refresh()
    assert "shapes" not in {answer(watcher.predictor(), image)[0] for image, _ in pairs}
    assert answer(first, triangle) == ("shapes", "triangle")
    ensemble.rollback(3)
    watcher.refresh()
    assert (version(watcher), answer(watcher.predictor(), triangle)) == (6, ("shapes", "triangle"))


@pytest.mark.parametrize("part", ["gate", "expert", "entry"])
def test_a_damaged_version_is_reported_and_the_old_one_serves_until_it_is_mended(
    watcher, store, part
):
    task = learn_here(store.root, "letters", glyphs("KW", 6), depth=0)
    file = store.root / "log/00000004.json" if part == "entry" else file_of(store.root, task, part)
    sound = file.read_bytes()
    file.write_bytes(sound[:-9])
    watcher.refresh()
    assert file.name in watcher.problems["default"]
    assert (version(watcher), answer(watcher.predictor(), shapes(1)[0][0])) == (
        3,
        ("shapes", "triangle"),
    )
    file.write_bytes(sound)
    watcher.refresh()
    assert (version(watcher), watcher.problems) == (4, {})


def test_a_damaged_task_can_be_removed_to_let_the_server_move_on(watcher, store):
    file_of(store.root, learn_here(store.root, "letters", glyphs("KW", 6), depth=0)).unlink()
    watcher.refresh()
    assert "is missing" in watcher.problems["default"]
    Ensemble.open(store.root).remove("letters")
    watcher.refresh()
    assert (version(watcher), watcher.problems) == (5, {})


@pytest.mark.parametrize("part", ["gate", "expert"])
def test_damage_to_the_served_version_is_found_before_any_request_needs_the_file(
    watcher, store, part
):
    def faults():
        watcher.damage.check(watcher.snapshots.values())
        return " ".join(watcher.damage.faults.values())

    file = file_of(store.root, store.snapshot().task("digits"), part)
    sound = file.read_bytes()
    assert not faults()
    file.write_bytes(sound[:-9])
    eventually(lambda: "Task 'digits'" in faults(), pause=0.05)
    file.write_bytes(sound)
    eventually(lambda: not faults(), pause=0.05)


def test_a_pin_holds_the_server_and_unpinning_releases_it(watcher, store):
    triangle, ensemble = shapes(1)[0][0], Ensemble.open(store.root)
    ensemble.classes.rename("shapes", "triangle", "wedge")
    watcher.refresh()
    assert answer(watcher.predictor(), triangle) == ("shapes", "wedge")
    ensemble.pin(3)
    ensemble.remove("stripes")
    watcher.refresh()
    assert (version(watcher), answer(watcher.predictor(), triangle)) == (3, ("shapes", "triangle"))
    ensemble.unpin()
    watcher.refresh()
    assert (version(watcher), answer(watcher.predictor(), triangle)) == (7, ("shapes", "wedge"))
