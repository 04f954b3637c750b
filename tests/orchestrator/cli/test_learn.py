"""What `learn` prints, asks and skips."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator import Ensemble
from tests.support import contents, run, shapes, stripes, write_folders

pytestmark = pytest.mark.ray


def test_a_twin_stops_before_training_and_goes_on_with_yes(cli, learned_copy, cluster, tmp_path):
    twin = write_folders(tmp_path / "twin", shapes(30, seed=3))
    command = ["learn", twin, "--depth", 0, "--address", cluster, "--store", learned_copy]
    before = contents(learned_copy)
    status, output, errors = cli(*command)
    assert (status, output, contents(learned_copy)) == (1, "", before)
    assert "Ray Train" not in errors
    for part in ("of the inputs of 'shapes'", "--replace", "--task", "--yes"):
        assert part in errors

    status, output, _ = cli(*command, "--yes")
    assert status == 0
    assert output.splitlines() == [
        "Learned twin from 60 samples.",
        "  2 classes: circle, triangle",
        "  Expert: a linear classifier on the frozen backbone",
        "  Balanced accuracy: 100% on 12 held-out samples (95% interval 76% to 100%)",
    ]
    assert "relatedness" in Ensemble.open(learned_copy).tasks()[-1]["reason"]


def test_the_same_command_goes_on_from_where_it_was_stopped(cli, blank, cluster, tmp_path):
    folders = [write_folders(tmp_path / "a", shapes(6)), write_folders(tmp_path / "b", stripes(5))]
    learning = Ensemble.open(blank, address=cluster).iter_learn(*folders, depth=0)
    next(learning)
    with pytest.raises(KeyboardInterrupt):
        learning.throw(KeyboardInterrupt)

    command = ["learn", *folders, "--depth", 0, "--address", cluster, "--store", blank]
    status, output, _ = cli(*command, "--json")
    tasks = [(task["name"], task.get("unchanged")) for task in map(json.loads, output.splitlines())]
    assert (status, tasks) == (0, [("a", True), ("b", None)])
    status, output, errors = cli(*command)
    assert (status, output.count("already learned"), "Ray" in errors) == (0, 2, False)
    assert Ensemble.open(blank).version == 2

    (folders[0] / "triangle/0.png").rename(folders[0] / "circle/0.png")
    status, _, errors = cli(*command)
    assert (status, "already has a task named 'a'" in errors) == (1, True)


def test_two_first_learns_at_once_both_land(cluster, tmp_path):
    folders = [write_folders(tmp_path / "a", shapes(5)), write_folders(tmp_path / "b", stripes(4))]
    options = ["--depth", 0, "--address", cluster, "--store", tmp_path / "store"]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda folder: run("learn", folder, *options), folders))
    assert [result.returncode for result in results] == [0, 0], [r.stderr for r in results]
    ensemble = Ensemble.open(tmp_path / "store")
    assert {task["name"] for task in ensemble.tasks()} == {"a", "b"}
    assert len(list(tmp_path.glob("store/files/*"))) == ensemble.check()["files"] == 7


def test_a_task_inside_a_zip_is_learned_by_the_path_offered_and_notes_come_first(
    cli, blank, cluster, tmp_path
):
    for name, pairs in {"shapes": shapes(6), "stripes": stripes(4)}.items():
        write_folders(tmp_path / "both" / name, pairs)
    (tmp_path / "both/shapes/circle/logo.svg").write_text("<svg/>")
    options = ["--depth", 0, "--address", cluster, "--store", blank]
    status, _, errors = cli("learn", shutil.make_archive("all", "zip", tmp_path / "both"), *options)
    offered = re.search(r"own path, such as (\S+);", errors)[1]
    assert (status, offered) == (1, str(tmp_path / "all.zip/shapes"))

    status, output, errors = cli("learn", offered, *options)
    assert (status, output.splitlines()[0]) == (0, "Learned shapes from 12 samples.")
    assert errors.count("all.zip/shapes/circle/logo.svg") == 1
    assert errors.index("logo.svg") < errors.index("extracting features")


def test_verbose_shows_the_stages_that_run_in_ray_train_too(cli, blank, cluster, tmp_path):
    folder = write_folders(tmp_path / "shapes", shapes(6))
    *_, errors = cli("learn", folder, "-v", "--depth", 1, "--address", cluster, "--store", blank)
    for stage in (
        "Cached 12 samples",
        "Fitted the gate",
        "Adapter: validation",
        "Trained the expert",
    ):
        assert stage in errors
