import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from orchestrator import Ensemble, ExpertGateError
from orchestrator.store.store import Store
from tests.support import MARKUP, agree, contents, file_of, glyphs, learn_here, write_folders


@pytest.fixture
def faulty(tmp_path):
    (tmp_path / "empty").mkdir()
    write_folders(tmp_path / "good", glyphs("01", 6))
    write_folders(tmp_path / "single", glyphs("0", 12))
    write_folders(tmp_path / "few", glyphs("01", 2))
    torn = write_folders(tmp_path / "torn", glyphs("01", 6)) / "1" / "7.png"
    torn.write_bytes(torn.read_bytes()[:60])


@pytest.mark.parametrize("arguments", [["--help"], ["learn", "--help"], ["tasks"]])
def test_help_and_tasks_import_neither_torch_nor_ray(learned, arguments, monkeypatch):
    monkeypatch.setenv("EXPERTGATE_STORE", str(learned))
    command = [sys.executable, "-X", "importtime", "-m", "orchestrator", *arguments]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.split("|")[-1].strip() for line in report.splitlines()}
    assert "typer" in modules
    assert not modules & {"torch", "ray"}


@pytest.mark.usefixtures("faulty")
@pytest.mark.parametrize(
    ("arguments", "cause", "remedy"),
    [
        (["absent"], "absent does not exist", "Check the path"),
        (["empty"], "empty holds no images", "one folder of images for each class"),
        (["single"], "only one class, '0'", "add images of another"),
        (["few"], "only 4 training images", "at least 10"),
        (["torn"], "torn/1/7.png: The image cannot be read", "Replace it"),
        (["good", "torn"], "torn/1/7.png", "Replace it"),
        (["shapes=good"], "already has a task named 'shapes'", "NAME=PATH"),
        (["good", "--parent", "owls"], "no other task named 'owls'", "expertgate tasks"),
        (["good", "--depth", 99], "has 9 blocks", "from 0 to 9"),
        (["good", "--address", "nonsense"], "Cannot join", "HOST:PORT"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(cli, learned, arguments, cause, remedy):
    before = contents(learned)
    status, output, errors = cli("learn", *arguments, "--store", learned)
    [_, message] = errors.split("Error:")
    assert (status, output) == (1, "")
    assert cause in message
    assert remedy in message
    assert contents(learned) == before


@pytest.mark.usefixtures("faulty")
def test_bad_data_does_not_create_a_store(cli, tmp_path):
    assert cli("learn", "torn")[0] == 1
    assert not (tmp_path / "ensemble").exists()


@pytest.mark.parametrize("command", [["tasks"], ["predict", "x"], ["evaluate", "x"], ["serve"]])
def test_a_store_that_does_not_exist_is_named_and_not_created(cli, tmp_path, command):
    status, _, errors = cli(*command)
    assert status == 1
    assert f"no store at {tmp_path / 'ensemble'}" in errors
    assert not list(tmp_path.iterdir())


def test_wrong_usage_has_status_2(cli):
    assert cli("learn")[0] == cli("learn", "x", "--transfer", "magic")[0] == 2
    assert cli("learn", "x", "--column", "species")[0] == 2


def test_init_fixes_the_backbone_once(cli):
    arguments = ["init", "--backbone", "resnet18.a1_in1k", "--image-size", 32, "--json"]
    assert json.loads(cli(*arguments)[1])["image_size"] == 32
    assert "already a store" in cli(*arguments)[2]
    assert "no tasks" in cli("predict", "x.png")[2]


def test_tasks_has_the_fixed_keys(cli, learned):
    *_, digits = json.loads(cli("tasks", "--json", "--store", learned)[1])
    assert digits.keys() >= {"name", "related", "relatedness", "parent", "transfer", "depth"}
    assert (digits["classes"], digits["depth"]) == (["0", "1", "7"], 2)


def test_predict_answers_the_rest_and_fails_for_one_bad_input(cli, learned, data):
    good = data / "shapes" / "train" / "triangle" / "0.png"
    status, output, _ = cli("predict", "absent.png", good, "--json", "--store", learned)
    bad, answer = map(json.loads, output.splitlines())
    assert (status, list(bad)) == (1, ["input", "error", "code"])
    assert list(answer) == [
        "input",
        "known",
        "task",
        "label",
        "confidence",
        "label_confidence",
        "gate",
        "novelty",
    ]
    assert (answer["input"], answer["label"]) == (str(good), "triangle")


READERS = {
    "jsonl": lambda path: list(map(json.loads, path.read_text().splitlines())),
    "csv": lambda path: list(csv.DictReader(path.read_text().splitlines())),
    "parquet": lambda path: pq.read_table(path).to_pylist(),
}


@pytest.mark.parametrize("suffix", READERS)
def test_predictions_are_written_in_the_format_of_the_suffix(cli, learned, data, tmp_path, suffix):
    shutil.copy(data / "shapes" / "train" / "triangle" / "0.png", "=1+1.png")
    path = tmp_path / f"answers.{suffix}"
    status, *_ = cli("predict", "absent", "=1+1.png", "--output", path, "--store", learned)
    bad, good = READERS[suffix](path)
    assert (status, good["label"]) == (1, "triangle")
    assert good["input"] == ("'=1+1.png" if suffix == "csv" else "=1+1.png")
    assert "does not exist" in bad["error"]


def test_an_input_is_not_overwritten_by_the_output(cli, learned, tmp_path):
    (path := tmp_path / "images.parquet").write_text("precious")
    assert cli("predict", path, "--output", path, "--store", learned)[0] == 1
    assert path.read_text() == "precious"


def test_names_cannot_steer_the_terminal(cli, learned, data):
    shutil.copy(data / "shapes" / "train" / "triangle" / "0.png", name := "[red]\x1b[2J.png")
    assert cli("predict", name, "--store", learned)[1].startswith("[red]\\x1b[2J.png  shapes")


def test_evaluate_prints_a_row_for_each_task_and_their_mean(cli, learned, data):
    status, output, _ = cli("evaluate", data / "shapes", data / "stripes", "--store", learned)
    assert status == 0
    assert [line.split()[0] for line in output.splitlines()[2:]] == ["shapes", "stripes", "mean"]


def test_remove_and_rollback_are_versions_in_the_history(cli, learned_copy, monkeypatch):
    monkeypatch.setenv("EXPERTGATE_STORE", str(learned_copy))
    assert "expertgate rollback 3" in cli("remove", "shapes")[1]
    assert [task["name"] for task in json.loads(cli("tasks", "--json")[1])] == ["stripes", "digits"]
    assert cli("report")[0] == 0
    assert cli("rollback", 3)[0] == 0
    assert cli("tasks")[1] == cli("tasks", "--at", 3)[1]
    entries = json.loads(cli("history", "--json")[1])[2:]
    assert [(e["version"], e["action"], e["tasks"], e["to"]) for e in entries] == [
        (3, "learn", ["digits"], None),
        (4, "remove", ["shapes"], None),
        (5, "rollback", [], 3),
    ]
    assert "rollback to version 3" in cli("history")[1]


@pytest.mark.usefixtures("faulty")
def test_a_replacement_that_loses_classes_needs_a_yes(cli, learned_copy):
    before = contents(learned_copy)
    status, _, errors = cli("learn", "digits=good", "--replace", "--store", learned_copy)
    assert (status, contents(learned_copy)) == (1, before)
    assert "lacks: '7'." in errors


@pytest.mark.ray
@pytest.mark.usefixtures("faulty")
def test_a_replaced_task_is_learned_afresh(cli, learned_copy, cluster):
    common = ["--store", learned_copy, "--json"]
    replace = ["digits=good", "--replace", "--yes", "--depth", 0, "--address", cluster]
    task = json.loads(cli("learn", *replace, *common)[1])
    assert (task["classes"], task["related"] != "digits") == (["0", "1"], True)
    assert json.loads(cli("history", *common)[1])[-1]["action"] == "replace"


def test_gc_asks_first_and_a_child_outlives_its_parents_files(cli, learned_copy, monkeypatch):
    monkeypatch.setenv("EXPERTGATE_STORE", str(learned_copy))
    learn_here(learned_copy, "child", pairs := glyphs("KW", 6), agree, parent="digits", depth=2)
    ask = ["predict", write_folders(learned_copy.parent / "child", pairs), "--task", "child"]
    answers, parent = cli(*ask), Store(learned_copy).snapshot().task("digits")
    cli("remove", "digits")
    status, _, errors = cli("gc")
    assert (status, file_of(learned_copy, parent).exists()) == (1, True)
    for part in ("delete 3 files", "replaced: digits.", "restored: 3 to 4.", "--yes"):
        assert part in errors
    assert cli("gc", "--yes")[1].startswith("Deleted 3 files")
    assert not any(file_of(learned_copy, parent, part).exists() for part in ("gate", "expert"))
    assert (cli(*ask), cli("check")[0], cli("gc")[0]) == (answers, 0, 0)
    assert cli("history")[1].count("files are deleted") == 2


def test_check_names_the_damaged_file_and_its_task(cli, learned_copy):
    (path := file_of(learned_copy, Store(learned_copy).snapshot().task("stripes"))).write_text("")
    status, output, _ = cli("check", "--store", learned_copy)
    assert status == 1
    assert f"{path.name}, of the task stripes, does not match its checksum" in output


@pytest.mark.ray
def test_a_zipped_sheet_with_hostile_names_is_learned_and_they_stay_text(
    cli, blank, cluster, tmp_path
):
    names = {"0": "=cmd|' /C calc'!A0", "1": f"../../{MARKUP}\x1b[2J", "7": "$(touch owned)"}
    task, root = "@..[red]`touch owned`", write_folders(tmp_path / "data", glyphs("017", 5))
    rows = [[path.relative_to(root), "x", names[path.parent.name]] for path in root.glob("*/*")]
    with (root / "sheet.tsv").open("w") as file:
        header, absent = ["photo", "site", "kind"], ["0/absent.png", "x", names["0"]]
        csv.writer(file, delimiter="\t").writerows([header, *rows, absent])
    (root / "photos").mkdir()
    for name in names:
        (root / name).rename(root / "photos" / name)
    archive = shutil.make_archive("data", "zip", root)
    before, store = set(tmp_path.iterdir()), ["--store", blank]

    options = ["--column", "label=kind", "--skip-unreadable", "--depth", 0, "--address", cluster]
    status, output, errors = cli("learn", f"{task}={archive}", *options, *store)
    assert status == 0, errors
    assert f"skipped {archive}/0/absent.png: There is no such file" in errors
    assert cli("predict", root, "--task", task, "--output", "out.csv", *store)[0] == 0
    assert "\x1b" not in output + errors + cli("predict", root, *store)[1]
    assert task in cli("tasks", *store)[1]
    assert json.loads(cli("tasks", "--json", *store)[1])[0]["classes"] == sorted(names.values())
    cells = {cell for row in READERS["csv"](tmp_path / "out.csv") for cell in row.values()}
    assert {f"'{task}", f"'{names['0']}"} <= cells
    assert set(tmp_path.iterdir()) - before == {tmp_path / "out.csv"}
    assert {path.parent.name for path in contents(blank)} == {"files", "log"}


@pytest.mark.ray
@pytest.mark.parametrize("command", ["learn", "predict"])
def test_too_many_workers_are_refused_before_the_data_is_read(cli, learned, cluster, command):
    options = ["--workers", 5000, "--address", cluster, "--store", learned]
    status, _, errors = cli(command, "absent", *options)
    assert (status, "not 5000" in errors, "loading" in errors) == (1, True, False)


def test_each_task_that_is_named_competes(cli, learned, data):
    inputs = [data / "shapes/train/triangle/0.png", data / "stripes/train/0/0.png"]
    named = ["--task", "shapes", "--task", "stripes", "--store", learned]
    lines = cli("predict", *inputs, *named)[1].splitlines()
    assert [line.split()[1:3] for line in lines] == [["shapes", "triangle"], ["stripes", "0"]]
    assert {len(line.split()) for line in lines} == {4}, "one confidence, as the README shows"
    assert "unknown (nearest: s" in cli("predict", data / "digits/train/0/0.png", *named)[1]


def test_pictures_writes_a_heat_map_for_each_image(cli, learned, data, tmp_path):
    arguments = [data / "shapes/train/triangle/0.png", "--pictures", "out", "--store", learned]
    status, output, _ = cli("predict", *arguments)
    assert (status, output.split()[-1]) == (0, "out/1-0-heat_map.png")
    assert (tmp_path / "out/1-0-heat_map.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)])
def test_verbose_logs_each_stage_of_one_command_only(cli, learned, data, order):
    arguments = [data / "shapes/test/circle", "--store", learned]
    status, output, errors = cli(*["--verbose", "predict"][order], *arguments)
    assert status == 0
    for stage in ("backbone", "gates", "experts"):
        assert f"The {stage} stage took" in errors
    _, quiet_output, quiet_errors = cli("predict", *arguments)
    assert (quiet_output, "stage" in quiet_errors) == (output, False)


def test_an_error_has_a_code_and_names_the_callers_own_options(cli, learned, data):
    other = f"shapes={data / 'stripes'}"
    *_, errors = cli("learn", other, "--store", learned)
    assert ("--replace" in errors, errors.endswith("[already_exists]\n")) == (True, True)
    with pytest.raises(ExpertGateError, match="`replace=True`") as refusal:
        Ensemble.open(learned).learn(other)
    assert (refusal.value.code, "--" in str(refusal.value)) == ("already_exists", False)


def test_every_command_keeps_to_its_namespace(cli, learned_copy, data, monkeypatch):
    monkeypatch.setenv("EXPERTGATE_STORE", str(learned_copy))
    learn_here(learned_copy, "shapes", data / "shapes", depth=0, namespace="acme")
    assert cli("classes", "rename", "shapes", "circle", "disc", "--namespace", "acme")[1].endswith(
        "expertgate rollback 1 --namespace acme\n"
    )
    circle = next((data / "shapes/test/circle").iterdir())
    assert json.loads(cli("predict", circle, "--no-reject", "--json")[1])["label"] == "circle"
    monkeypatch.setenv("EXPERTGATE_NAMESPACE", "acme")
    assert json.loads(cli("predict", circle, "--no-reject", "--json")[1])["label"] == "disc"
    assert json.loads(cli("evaluate", data / "shapes", "--json")[1])["accuracy"] == 1
    assert cli("report")[0] == 0
    assert "stripes" not in Path("report.html").read_text()
    assert "The namespace 'acme' has no task named 'digits'" in cli("remove", "digits")[2]
    assert "unnamed-1" in cli("discover", data / "stripes", "--output", "groups")[1]
    for command in (["pin", 1], ["rollback", 0], ["gc", "--yes"]):
        assert cli(*command)[0] == 0
    key = cli("keys", "add")[1].strip()
    assert key.split("_")[1] in (listed := cli("keys", "list")[1])
    assert key not in listed
    assert json.loads(cli("namespaces", "--json")[1]) == [
        {"name": "default", "tasks": 3, "version": 3, "pinned": None, "keys": 0},
        {"name": "acme", "tasks": 0, "version": 4, "pinned": 1, "keys": 1},
    ]
