"""Data as other tools export it is read rightly, and what is not used is named."""

import json
import re
import shutil
import tracemalloc

import pytest

from orchestrator.data.archives import unpack
from tests.workloads.classification.layouts import (
    BY_NAME,
    CLASSES,
    FLAT,
    LABELS,
    PETS,
    PNG,
    each,
    json_lines,
    notes,
    offered,
    parquet,
    read,
    records,
    refusal,
    sheet,
    surveyed,
    write,
)
from workloads.base import Data
from workloads.classification.data.sources import read_inputs, read_split
from workloads.classification.workload import Classification
from workloads.errors import ExpertGateError

STUDIO = "image,id,choice,annotator,annotation_id,created_at,updated_at,lead_time"


def studio(image, header=STUDIO, label="{label}"):
    return sheet(header, f"{image},{{id}},{label},1,{{id}},2024-01-01,2024-01-01,1.5")


def test_images_and_masks_are_refused_as_segmentation_data(tmp_path):
    refusal(write(tmp_path, FLAT, each("masks/{name}")), "segmentation data")


def test_yolo_is_refused_as_detection_data(tmp_path):
    for split in ("train", "valid"):
        boxes = dict.fromkeys(each("labels/{id}.txt"), "0 0.5 .5 0.2 1\n")
        write(tmp_path / split, FLAT, boxes | {"labels/0.txt": ""})
    refusal(tmp_path, r"detection data \(YOLO\)")


def test_two_tasks_are_refused_with_both_readings(tmp_path):
    write(tmp_path, each("home/{label}/{name}"), each("zoo/wild {label}/{name}"))
    refusal(tmp_path, "'home' and 'zoo' .* could be tasks, .* or classes")


@pytest.mark.parametrize("name", ["no_label", "unsup", "Unlabeled", "unlabelled images", "to-sort"])
@pytest.mark.parametrize("split", ["", "train"])
def test_an_unlabelled_folder_is_named_and_one_option_leaves_it_out_or_keeps_it(
    tmp_path, name, split
):
    write(tmp_path / "export" / split, CLASSES, f"{name}/x.png")
    shutil.make_archive(tmp_path / "job", "zip", tmp_path, "export")
    (tmp_path / "out").mkdir()
    for root in (tmp_path / "export", unpack(tmp_path / "job.zip", tmp_path / "out")):
        message = refusal(root, f"{name!r} could be a class, or mean")
        assert read(root, **offered(message, "--exclude")) == BY_NAME
        assert read(root, **offered(message, "--as-class")) == [*BY_NAME, ("x.png", name)]


def test_one_hot_columns_are_read_and_rows_with_several_labels_are_named(tmp_path):
    text = sheet("filename, cat, dog", "{name}, {cat}, {dog}")
    write(tmp_path / "train", list(PETS), {"_classes.csv": text})
    write(tmp_path / "valid", "x.png", {"_classes.csv": "filename, dog\nx.png, 1"})
    assert (read(tmp_path), read(tmp_path, "validation")) == (BY_NAME, [("x.png", "dog")])
    write(tmp_path / "train", {"_classes.csv": text.replace("3.png, 1, 0", "3.png, 1, 1")})
    refusal(tmp_path, "line 5 lists 3.png, which has several labels: 'cat', 'dog'")


@pytest.mark.parametrize("path", ["{name}", "part{cat}/{name}"], ids=["flat", "in parts"])
@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_imagefolder_metadata_is_read(tmp_path, path, suffix):
    rows = records(file_name=path, label="{label}")
    csv = sheet("file_name,label", f"{path},{{label}}")
    content = {"jsonl": json_lines(rows), "csv": csv, "parquet": parquet(rows)}[suffix]
    for split in ("train", "test"):
        write(tmp_path / split, each(path), {f"metadata.{suffix}": content})
    assert read(tmp_path) == read(tmp_path, "test") == BY_NAME
    assert notes(tmp_path) == ""
    assert len(list(read_inputs(Data(tmp_path)))) == 24


@pytest.mark.parametrize("header", ["Id,Category", "image_id,breed", ""])
@pytest.mark.parametrize("folder", ["train", "train_images"])
def test_ids_without_an_extension_are_read(tmp_path, header, folder):
    write(tmp_path, each(f"{folder}/{{name}}"), each("test/{name}"))
    write(tmp_path, {"train.csv": sheet(header, "{id},{label}"), "test.csv": sheet("id", "{id}")})
    write(tmp_path, {"sample_submission.csv": sheet("id,label", "{id},cat")})
    assert read(tmp_path) == read(tmp_path / "train.csv") == BY_NAME
    assert {path.load().parent.name for path in read_inputs(Data(tmp_path / "train.csv"))} == {
        folder
    }
    assert f"no row lists are not used: 12, such as {tmp_path}/test/0.png" in notes(tmp_path)
    assert "sample_submission.csv" in notes(tmp_path)


@pytest.mark.parametrize(
    ("reference", "file"),
    [
        ("/data/upload/1/{name}", "upload/1/{name}"),
        ("/data/upload/1/{name}", "photos/{name}"),
        ("/data/upload/7/0a1b2c3d-{name}", "{name}"),
        ("/data/local-files/?d=my%20pets/{name}", "my pets/{name}"),
        ("https://example.invalid/pets/{name}?signature=1", "photos/{name}"),
        ("s3://bucket/pets/{name}", "pets/{name}"),
        ("C:\\Users\\me\\pets\\{name}", "photos/{name}"),
    ],
)
def test_label_studio_is_read_given_the_images_folder_if_need_be(tmp_path, reference, file):
    root = write(tmp_path / "export", {"project.csv": studio(reference)}, each(file))
    assert read(root) == read(root / "project.csv") == BY_NAME
    table = write(tmp_path / "far" / "away", {"project.csv": studio(reference)}) / "project.csv"
    assert "--skip-unreadable" not in refusal(table, "None of the images .* --images DIR")
    assert read(table, images=root) == BY_NAME


@pytest.mark.parametrize("header", ["image,label", "picture,species", ""])
@pytest.mark.parametrize("cell", ["", "pending"])
def test_a_first_row_without_an_image_is_named(tmp_path, header, cell):
    text = sheet(header, "images/{name},{label}").replace("images/0.png", cell)
    table = write(tmp_path, FLAT, {"labels.csv": text}) / "labels.csv"
    refusal(table, "pending: There is no such" if cell else f"line {1 + bool(header)}: .* no image")
    assert surveyed(table, skip_unreadable=True).samples == 11


@pytest.mark.parametrize("given", ["", "labels.txt"], ids=["in a folder", "by itself"])
def test_unicode_text_from_excel_is_refused_with_how_to_save_it(tmp_path, given):
    write(tmp_path, FLAT, {"labels.txt": LABELS.replace(",", "\t").encode("utf-16")})
    refusal(tmp_path / given, 'labels.txt .* Save it as "CSV UTF-8"')


@pytest.mark.parametrize(
    "table",
    [
        {"notes.csv": "café,1\n".encode("cp1252")},
        {"notes.csv": "file,comment\ncat/0.png,floué\n".encode("cp1252")},
        {"notes.csv": "file,comment\ncat/0.png,blurred\n"},
        {"label_map.csv": "id,label\n0,cat\n1,dog\n"},
        {"quality.csv": sheet("file,sharpness", "{label}/{name},0.{id}5")},
        {"metadata.jsonl": json_lines(records(file_name="{label}/{name}", text="A {label}."))},
        {"results.parquet": parquet([{"epoch": 1, "loss": 0.5}])},
        {"LICENSE.txt": sheet("", "{label}/{name} by someone")},
        {"budget.xlsx": b"PK"},
        {"more.zip": b"PK"},
        dict.fromkeys(each("{label}/{id}.xml"), "<annotation></annotation>"),
    ],
    ids=lambda table: next(iter(table)),
)
def test_an_unrelated_table_does_not_block_class_folders(tmp_path, table):
    assert read(write(tmp_path, CLASSES, table)) == BY_NAME
    assert next(iter(table)) in notes(tmp_path)


READ = {
    "Roboflow's folders": [each("train/{label}/{name}"), {"README.roboflow.txt": "12 images."}],
    "a folder in a folder": [each("export/pets/{label}/{name}")],
    "folders inside one class": [each("{label}/all/{name}")],
    "Label Studio's JSON-MIN": [
        FLAT,
        {
            "project.json": json.dumps(
                records(image="/data/upload/1/{name}", id="{id}", choice="{label}")
            )
        },
    ],
    "a control with a name of its own": [
        FLAT,
        {"a.csv": studio("{name}", STUDIO.replace("choice", "pet"))},
    ],
    "a list of one choice": [
        FLAT,
        {"a.csv": studio("{name}", label='"{{""choices"": [""{label}""]}}"')},
    ],
    "a list from pandas": [FLAT, {"a.csv": sheet("file,labels", "{name},['{label}']")}],
    "one-hot floats": [FLAT, {"a.csv": sheet("image,cat,dog", "{id},{cat}.0,{dog}.0")}],
    "a label and its number": [
        FLAT,
        {"a.csv": sheet("file,label,category", "{name},{label},{cat}")},
    ],
    "ids in two folders": [
        each("part_{cat}/{name}"),
        {"a.csv": sheet("image_id,dx", "{id},{label}")},
    ],
    "ids as integers": [
        FLAT,
        {"a.jsonl": json_lines({"id": int(n[:-4]), "label": own} for n, own in BY_NAME)},
    ],
    "a table that agrees with the folders": [
        CLASSES,
        {"a.csv": sheet("file,label", "{label}/{name},{label}")},
    ],
    "metadata at the root": [
        each("train/{name}"),
        "test/x.png",
        {"metadata.csv": sheet("file_name,label", "train/{name},{label}") + "test/x.png,cat"},
    ],
    "a table in each part": [
        each("train/part{cat}/{name}"),
        {
            "train/part0/metadata.csv": sheet(
                "file_name,label", "{name},{label}", dict(list(PETS.items())[6:])
            )
        },
        {
            "train/part1/metadata.csv": sheet(
                "file_name,label", "{name},{label}", dict(list(PETS.items())[:6])
            )
        },
    ],
    "folders to train and a table to test": [
        each("train/{label}/{name}"),
        "test/x.png",
        {"test.csv": "file,label\nx.png,cat"},
    ],
    "a split column in train.csv": [
        FLAT,
        "images/x.png",
        {"train.csv": sheet("file,label,split", "{name},{label},train") + "x.png,cat,test"},
    ],
}


@pytest.mark.parametrize("name", READ)
def test_a_layout_with_one_reading_is_read(tmp_path, name):
    assert read(write(tmp_path, *READ[name])) == BY_NAME
    assert "not used" not in notes(tmp_path)


@pytest.mark.parametrize("classes", [("mask", "no_mask"), ("ski mask", "hat"), ("train", "bus")])
def test_classes_that_only_sound_like_something_else_are_read(tmp_path, classes):
    write(tmp_path, *(each(f"{name}/{{name}}") for name in classes))
    assert surveyed(tmp_path).classes == set(classes)


SPLITS = [each("train/{label}/{name}"), "test/cat/x.png"]
NOTED = {
    "outside the splits are not used: 2, such as .*cover.png": [
        *SPLITS,
        "cover.png",
        "extra/x.png",
    ],
    "cannot be read are not used: 1, such as .*x.CR3": [CLASSES, {"cat/x.CR3": "raw"}],
    "no row lists are not used: 1": [FLAT, "images/x.png", {"a.csv": LABELS}],
    "repeat an image: 1": [FLAT, {"a.csv": LABELS + "0.png,cat"}],
    "all.csv is not used": [FLAT, {"train.csv": LABELS, "all.csv": LABELS}],
    "No row of .*test.csv has a label": [
        FLAT,
        {"train.csv": LABELS, "test.csv": "file,label\n0.png,"},
    ],
    "column 'label', not 'coarse_label'": [
        FLAT,
        {"a.csv": sheet("file,label,coarse_label", "{name},{label},pet")},
    ],
    "one-hot columns, not 'site'": [
        FLAT,
        {"a.csv": sheet("file,site,cat,dog", "{name},x,{cat},{dog}")},
    ],
    "those in .*metadata.csv, not the folders'": [
        each("day{cat}/{name}"),
        {"metadata.csv": sheet("file_name,label", "day{cat}/{name},{label}")},
    ],
    "inside .*cat are all taken as the class 'cat'": [
        [path.replace("cat/", f"cat/{len(path) + at % 2}/") for at, path in enumerate(CLASSES)]
    ],
    "2 more files are not used": [CLASSES, {f"run {letter}.csv": "a,b" for letter in "abcdefg"}],
}


@pytest.mark.parametrize("note", NOTED)
def test_what_is_not_used_is_named(tmp_path, note):
    assert read(write(tmp_path, *NOTED[note])) == BY_NAME
    assert re.search(note, notes(tmp_path))


@pytest.mark.parametrize("cell", ["#N/A", "2", "0.5"])
def test_a_one_hot_cell_that_is_neither_0_nor_1_is_named(tmp_path, cell):
    text = sheet("file,cat,dog", "{name},{cat},{dog}").replace("3.png,1,0", f"3.png,1,{cell}")
    refusal(write(tmp_path, FLAT, {"a.csv": text}), "line 5 has no usable label")


def test_a_one_hot_column_may_have_any_name(tmp_path):
    write(tmp_path, FLAT, {"a.csv": sheet("file,text,photo", "{name},{cat},{dog}")})
    assert surveyed(tmp_path).classes == {"text", "photo"}


def test_a_class_that_is_named_as_a_test_split_is_named(tmp_path):
    assert "taken as the class 'test'" in notes(write(tmp_path, CLASSES, "test/x.png"))


@pytest.mark.parametrize("reference", ["{id}", "{name}", "/home/me/train/{name}"])
def test_a_missing_image_is_not_replaced_by_a_namesake(tmp_path, reference):
    table = {"train.csv": sheet("image,label", f"{reference},{{label}}")}
    write(tmp_path, each("train/{name}")[1:], each("test/{name}"), table)
    refusal(tmp_path, r"0(\.png)?: There is no such file")
    shutil.rmtree(tmp_path / "train")
    refusal(tmp_path, "None of the images")


@pytest.mark.parametrize(
    "value", ["old", "cat/old", "./cat/old", "*.gif", "x[1].gif", "{}/cat/old/"]
)
@pytest.mark.parametrize("table", [None, "{label}/{name}", "{id}"])
def test_what_is_excluded_is_left_out_of_folders_tables_and_inputs(tmp_path, value, table):
    source = write(tmp_path, CLASSES, "cat/old/x[1].gif")
    options = {"exclude": [value.format(tmp_path)]}
    if table:
        last = "x[1]" if table == "{id}" else "cat/old/x[1].gif"
        write(tmp_path, {"a.csv": sheet("file,label", f"{table},{{label}}") + f"{last},cat"})
        source = tmp_path / "a.csv"
    assert len(read(source)) == 13
    assert read(source, **options) == read(tmp_path, **options) == BY_NAME
    assert len(list(read_inputs(Data(source, **options)))) == 12
    assert notes(source, **options) == ""


def test_an_option_that_has_no_effect_is_named(tmp_path):
    found = notes(write(tmp_path, CLASSES), exclude=["dgo"], as_class=["cta"], images=tmp_path)
    for text in ("--exclude dgo matches nothing", "--as-class cta matches nothing", "--images are"):
        assert text in found


def test_a_fault_in_the_labels_is_found_before_any_image_is_decoded(tmp_path):
    write(tmp_path, each("train/{label}/{name}"), "val/no_label/x.png")
    decoded = []
    with pytest.raises(ExpertGateError, match="no_label"):
        Classification.survey(Data(tmp_path), decoded.append)
    assert not decoded


def test_a_layout_holds_no_images_bytes(tmp_path):
    rows = [{"image": PNG + bytes(100_000) + bytes([n]), "label": "ab"[n % 2]} for n in range(200)]
    write(tmp_path, {"train.parquet": parquet(rows)})
    tracemalloc.start()
    samples = read_split(Data(tmp_path), "train")
    assert sum(1 for _ in samples) == 200
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000_000
