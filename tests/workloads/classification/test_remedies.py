"""Each refusal of the readers, and each remedy that its message offers."""

import json
import os
import re
import shutil
import struct
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from torch.utils.data import Subset
from torchvision.datasets import MNIST, ImageFolder

from tests.workloads.classification.layouts import (
    BY_NAME,
    CLASSES,
    FLAT,
    LABELS,
    PETS,
    PNG,
    each,
    json_lines,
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
from workloads.classification.data.sources import IMAGES, read_inputs
from workloads.classifier.folds import data_warnings
from workloads.errors import ExpertGateError

TRAIN = each("train/{label}/{name}")
ROWS = records(image="{name}", label="{label}")
SOUND = {"cat": 6, "dog": 6}


@dataclass
class Remedy:
    """What a user does on reading `advice`, and the training images of each class afterwards."""

    advice: str
    remove: tuple = ()
    add: tuple = ()
    give: str | None = None
    """A path to give in place of the first."""
    flag: str | None = None
    """One to give just as the message spells it."""
    choice: int = 0
    options: dict = field(default_factory=dict)
    classes: dict = field(default_factory=SOUND.copy)


@dataclass
class Case:
    cause: str
    files: list
    remedies: list
    give: str = ""
    options: dict = field(default_factory=dict)


def exclude(**classes):
    return Remedy("--exclude", flag="--exclude", classes=classes or SOUND)


def as_class(**classes):
    return Remedy("--as-class", flag="--as-class", classes=classes or SOUND)


def column(choice=0, **classes):
    return Remedy("--column", flag="--column", choice=choice, classes=classes or SOUND)


def skip(**classes):
    return Remedy("skip-unreadable", options={"skip_unreadable": True}, classes=classes)


def rewrite(advice, name="a.csv", content=LABELS, **classes):
    return Remedy(advice, add=[{name: content}], classes=classes or SOUND)


def table(cause, content, *remedies, name="a.csv", **options):
    """A table that is given by itself."""
    return Case(cause, [FLAT, {name: content}], remedies, name, options)


def export(cause, files, *remedies):
    return Case(cause, [FLAT, files], remedies or [NEW_FOLDER])


NEW_FOLDER = Remedy("into a new folder", add=[each("new/{label}/{name}")], give="new")
IMAGENET = Remedy("as ImageNet", add=[each("new/{label}/{name}")], give="new")
ADD_TABLE = Remedy("add a CSV of paths and labels", add=[{"a.csv": LABELS}])
SAVE_AS_CSV = rewrite('Save it as "CSV UTF-8"')
ONE_LABEL = rewrite("Give each image one label")
DROP_ROW = rewrite("drop its rows", content=LABELS.replace("\n0.png,cat", ""), cat=5, dog=6)
COCO = json.dumps({"images": [{"id": 0, "file_name": "0.png"}], "annotations": []})
DATUMARO = '{"items": [{"annotations": [{"type": "label", "label_id": 0}]}]}'
BOXES = [{"x": 1, "y": 2, "rectanglelabels": ["cat"]}]
EMBEDDED = [{"image": {"bytes": PNG}, "label": label} for label in PETS.values()]


def sort(*remove, into=CLASSES):
    return Remedy("Sort the images into one folder for each class", remove, [into])


def instead(advice, remove, *add, **rest):
    return Remedy(advice, [remove], add, **rest)


FOLDERS = [
    Case("does not exist", [CLASSES], [Remedy("Check the path", give="")], "typo"),
    Case("a single file", [CLASSES], [Remedy("Give a folder", give="")], "cat/0.png"),
    Case(
        "holds no images",
        [{"notes.md": ""}],
        [
            Remedy("Give a folder that holds one folder of images for each class", add=[CLASSES]),
            Remedy("a table of paths and labels", add=[FLAT, {"a.csv": LABELS}]),
        ],
    ),
    Case(
        "holds no images",
        [dict.fromkeys(each("{label}/{id}.svg"), "")],
        [Remedy("save them as JPEG or PNG", add=[CLASSES])],
    ),
    Case("is an archive", [{"train.zip": "PK"}], [Remedy("Unpack it there", add=[TRAIN])]),
    Case("0.png is in no class folder", [list(PETS)], [sort(*PETS), ADD_TABLE]),
    Case(
        "x.png is in no class folder",
        [CLASSES, "x.png", "y.jpg"],
        [sort("x.png", "y.jpg"), exclude()],
    ),
    Case(
        "val/x.png is in no class folder",
        [TRAIN, "val/x.png"],
        [sort("val", into="val/cat/x.png"), exclude()],
    ),
    Case(
        "test is named for a split",
        [each("train/{name}"), "test/x.png"],
        [
            sort("train", "test", into=TRAIN),
            ADD_TABLE,
            as_class(train=12, test=1),
        ],
    ),
    Case(
        "test is named for a split",
        [each("train/{name}"), "test/x.png", "extra/y.png"],
        [as_class(train=12, test=1, extra=1)],
    ),
    Case(
        "could be a split or a class",
        [TRAIN, "bus/x.png"],
        [Remedy("NAME=.*/train;", give="train"), as_class(train=12, bus=1)],
    ),
    Case(
        "named for one split",
        [TRAIN, "train_crops/cat/x.png", "test/cat/y.png"],
        [
            instead("Merge them", "train_crops", "train/cat/x.png", classes={"cat": 7, "dog": 6}),
            exclude(),
        ],
    ),
    Case(
        "dev holds the same classes",
        [TRAIN, "test/cat/x.png", "dev/cat/y.png"],
        [
            instead("Name it train, validation or test", "dev", "validation/cat/y.png"),
            exclude(),
        ],
    ),
    Case(
        "no train split",
        [each("test/{label}/{name}")],
        [Remedy("Add one", add=[TRAIN]), Remedy(r"NAME=.*/test\.", give="test")],
    ),
    Case(
        "only files of a kind",
        [CLASSES, {"eel/x.CR3": ""}],
        [
            Remedy("save them as JPEG or PNG", add=["eel/x.png"], classes=SOUND | {"eel": 1}),
            exclude(),
        ],
    ),
    Case(
        "'no_label' could be a class",
        [CLASSES, "no_label/x.png"],
        [exclude(), as_class(**SOUND, no_label=1)],
    ),
    Case(
        "holds splits",
        [each("{label}/train/{name}"), each("{label}/test/{name}")],
        [
            Remedy("put the splits above the classes", ["cat", "dog"], [TRAIN, "test/cat/x.png"]),
        ],
    ),
    Case(
        "holds splits",
        [
            each(f"{task}/{split}/{{label}}/{{name}}")
            for task in "ab"
            for split in ("train", "test")
        ],
        [Remedy("give its own path", give="a")],
    ),
    Case(
        "could be tasks",
        [each(f"{task}/{{label}}/{{name}}") for task in "abc"],
        [Remedy("such as .*/a;", give="a"), as_class(a=12, b=12, c=12)],
    ),
    Case(
        "look like parts",
        [each("batch {cat}/{name}")],
        [
            sort("batch 0", "batch 1"),
            ADD_TABLE,
            as_class(**{"batch 0": 6, "batch 1": 6}),
        ],
    ),
    Case(
        "segmentation data",
        [FLAT, each("masks/{name}")],
        [NEW_FOLDER, as_class(images=12, masks=12)],
    ),
    Case(
        "segmentation data",
        [each("scans/{name}"), each("GT/{id}_mask.png")],
        [as_class(scans=12, GT=12)],
    ),
    Case(
        "segmentation data", [each("train_images/{name}"), each("train_masks/{name}")], [NEW_FOLDER]
    ),
    Case(
        "segmentation data",
        [each("{label}/images/{name}"), each("{label}/masks/{name}")],
        [exclude()],
    ),
    Case(
        "segmentation data",
        [CLASSES, "cat/0_mask.png", "cat/0_mask_1.png"],
        [exclude(), as_class(cat=8, dog=6)],
    ),
    Case(
        "segmentation data",
        [
            each("train/{name}"),
            each("train/{id}_mask.png"),
            {"train/_classes.csv": "Pixel Value, Class\n0, sky"},
        ],
        [NEW_FOLDER],
    ),
    Case(
        "may be a copy",
        [each("cells/{label}/{name}"), each("cells/cells/{label}/{name}")],
        [exclude(), as_class(**SOUND, cells=12)],
    ),
    Case(
        "images with several labels",
        [CLASSES, "cat dog/x.png"],
        [exclude(), as_class(**SOUND, **{"cat dog": 1})],
    ),
    Case(
        "'pred' could be a class", [CLASSES, "pred/x.png"], [exclude(), as_class(**SOUND, pred=1)]
    ),
    Case("only one class", [CLASSES[:6]], [Remedy("add images of another", add=[CLASSES])]),
    Case("only 9 training images", [CLASSES[:9]], [Remedy("at least 10", add=[CLASSES])]),
    Case(
        "spelled in two ways",
        [CLASSES, "Cat/x.png"],
        [
            instead("Spell them alike", "Cat", "cat/x.png", classes={"cat": 7, "dog": 6}),
            instead("names differ more", "Cat", "Big cat/x.png", classes=SOUND | {"Big cat": 1}),
        ],
    ),
    Case(
        "is not UTF-8",
        [CLASSES, os.fsdecode(b"\xe9/x.png")],
        [instead("Rename it", os.fsdecode(b"\xe9"), "é/x.png", classes=SOUND | {"é": 1})],
    ),
    Case(
        "'eel' is in the validation split",
        [TRAIN, "val/eel/x.png"],
        [
            instead("Check its spelling", "val", "val/cat/x.png"),
            Remedy("add training images", add=["train/eel/y.png"], classes=SOUND | {"eel": 1}),
        ],
    ),
    Case(
        "0.png: This is not an image",
        [CLASSES, {"cat/0.png": ""}],
        [Remedy("Save it as", add=[CLASSES]), skip(cat=5, dog=6)],
    ),
    Case(
        "No training image of the class 'eel'",
        [CLASSES, {"eel/x.png": ""}],
        [
            Remedy("Repair", add=["eel/x.png"], classes=SOUND | {"eel": 1}),
            instead("drop the class", "eel"),
        ],
        options={"skip_unreadable": True},
    ),
]

EXPORTS = [
    export("CVAT's tags", {"annotations.xml": '<annotations><image><tag label="cat"/>'}, IMAGENET),
    export(
        "Datumaro's tags",
        {"annotations/default.json": DATUMARO},
        IMAGENET,
    ),
    export(
        "Label Studio's full JSON",
        {"a.json": '[{"annotations": [{"result": [{"from_name": "choice"}]}]}]'},
        instead("as CSV", "a.json", {"a.csv": LABELS}),
        rewrite("JSON-MIN", "a.json", json.dumps(ROWS)),
    ),
    export(r"data \(CVAT\)", {"annotations.xml": '<annotations><image><box label="cat"/>'}),
    export(
        r"data \(Datumaro\)",
        {"a.json": DATUMARO.replace("label", "bbox", 1)},
    ),
    export(r"data \(COCO\)", {"images/_annotations.coco.json": COCO}),
    export(r"data \(Pascal VOC\)", dict.fromkeys(each("Annotations/{id}.xml"), "<annotation>")),
    export(r"data \(YOLO\)", dict.fromkeys(each("images/{id}.txt"), "3 0.1 0.2 0.3 0.4 0.5 0.6")),
    export(r"data \(YOLO\)", {"data.yaml": "nc: 1\nnames: [cat]"}),
    export("detection or segmentation", dict.fromkeys(each("images/{id}.json"), '{"shapes": []}')),
    export("label is a box", {"a.json": json.dumps([row | {"label": BOXES} for row in ROWS])}),
    export("label is a box or a mask", {"a.csv": sheet("image,mask", "{name},{id}_m.png")}),
    export(
        "column 'objects'",
        {"metadata.jsonl": json_lines({"file_name": name, "objects": {}} for name in PETS)},
    ),
    export(
        "column 'xmin'",
        {"_annotations.csv": sheet("filename,class,xmin,ymin", "{name},{label},1,2")},
        NEW_FOLDER,
        column(),
    ),
    export(
        "a file of its own", dict.fromkeys(each("images/{id}.txt"), "cat"), rewrite("in one CSV")
    ),
    export("each row has a box", {"_annotations.csv": sheet("", "{name},1,2,8,9,{label}")}),
    export("YOLO Keras", {"_annotations.txt": sheet("", "{name} 1,2,8,9,{dog}")}),
    export("is a workbook", {"labels.xlsx": "PK"}, SAVE_AS_CSV),
    export("names images", {"labels.txt": sheet("", "{name} {label}")}, SAVE_AS_CSV),
    export("names images", {"labels.json": json.dumps(PETS)}, SAVE_AS_CSV),
    export("is a submission", {"sample_submission.csv": LABELS}, rewrite("Add the table")),
    export("a list of classes", {"classes.csv": "id,label\n0,cat\n1,dog"}, rewrite("Add a table")),
    export(
        "No row of", {"a.csv": sheet("file,label", "{name},")}, rewrite("Give each one a label")
    ),
    export(
        "no 'label' column",
        {"a.csv": sheet("file_name,text", "{name},A {label}.")},
        rewrite("Add one"),
    ),
    export(
        "no 'label' column",
        {"a.csv": sheet("file_name,story", "{name},Photo {id}")},
        rewrite("Add one"),
    ),
    Case(r"data \(COCO\)", [CLASSES, {"coco.json": COCO}], [NEW_FOLDER, as_class()]),
    table(r"data \(COCO\)", COCO, NEW_FOLDER, name="a.json"),
    table(
        "not in a form that is read",
        "PK",
        Remedy('"CSV UTF-8"', add=[{"a.csv": LABELS}], give="a.csv"),
        name="a.xlsx",
    ),
]

TABLES = [
    table("not UTF-8", LABELS.encode("utf-16"), SAVE_AS_CSV),
    table(
        "not UTF-8",
        json_lines(ROWS).encode("utf-16"),
        rewrite("Save it as UTF-8", "a.jsonl", json_lines(ROWS)),
        name="a.jsonl",
    ),
    table(
        "line 2 cannot be read as JSON",
        "{}\n{",
        rewrite("Mend it", "a.jsonl", json_lines(ROWS)),
        name="a.jsonl",
    ),
    table(
        "line 1 is not a JSON object",
        "[]",
        rewrite("one for each row", "a.jsonl", json_lines(ROWS)),
        name="a.jsonl",
    ),
    table(
        "is not a list", "{}", rewrite("Write a list", "a.json", json.dumps(ROWS)), name="a.json"
    ),
    table(
        "cannot be read as Parquet",
        "PAR1",
        rewrite("undamaged copy", "a.parquet", parquet(ROWS)),
        name="a.parquet",
    ),
    table(
        "metadata .* is damaged",
        parquet(ROWS, {"huggingface": "{"}),
        rewrite("Write the file again", "a.parquet", parquet(ROWS)),
        name="a.parquet",
    ),
    table(
        "cannot be read as a table",
        LABELS + '"' + "x" * 200_000,
        rewrite("quote that is not closed"),
    ),
    table("several lines", LABELS.replace("0.png,cat", '0.png,"cat'), rewrite("stray quote")),
    table(
        "more cells",
        LABELS.replace(",dog", ",dog, old"),
        rewrite(
            "Put quotes", content=LABELS.replace(",dog", ',"dog, old"'), cat=6, **{"dog, old": 6}
        ),
    ),
    table(
        "two columns named",
        sheet("file,Label,LABEL", "{name},{label},x"),
        rewrite("Rename one", content=sheet("file,Label,other", "{name},{label},x")),
    ),
    table(
        "no 'label' column",
        sheet("file,site,pet", "{name},x,{label}"),
        Remedy("--column label=NAME", options={"columns": {"label": "pet"}}),
    ),
    table(
        "no 'pte' column",
        LABELS,
        Remedy("--column label=NAME", options={"columns": {"label": "label"}}),
        columns={"label": "pte"},
    ),
    table(
        "No column plays the role",
        LABELS,
        Remedy("image, label, split", options={"columns": {"label": "label"}}),
        columns={"lable": "label"},
    ),
    table(
        "no 'image' column",
        sheet("large,small,label", "{name},x.png,{label}"),
        Remedy("--column image=NAME", options={"columns": {"image": "large"}}),
    ),
    table(
        "'label' or 'class'",
        sheet("file,label,class", "{name},{label},pet {id}"),
        column(0),
        column(1, **dict.fromkeys(each("pet {id}"), 1)),
    ),
    table(
        "line 2 has no usable label",
        LABELS.replace("0.png,cat", "0.png,", 1),
        ONE_LABEL,
        DROP_ROW,
        skip(cat=5, dog=6),
    ),
    table(
        "0.png, which has several labels",
        LABELS + "0.png,dog",
        ONE_LABEL,
        DROP_ROW,
        skip(cat=5, dog=6),
    ),
    table(
        "several labels",
        LABELS.replace("0.png,cat", '0.png,"{""choices"": [""cat"", ""dog""]}"', 1),
        skip(cat=5, dog=6),
    ),
    table(
        "several labels",
        LABELS.replace("0.png,cat", "0.png,cat dog", 1),
        skip(cat=5, dog=6),
        as_class(cat=5, dog=6, **{"cat dog": 1}),
    ),
    table(
        "(?s)several labels.*And 7 more", sheet("file,tags", "{name},{label} indoors"), ONE_LABEL
    ),
    table(
        "several labels: '1', '2'",
        sheet("file,labels", "{name},{cat} 2"),
        ONE_LABEL,
        as_class(**{"0 2": 6, "1 2": 6}),
    ),
    table(
        "several labels: 'cat', 'long_hair'",
        LABELS.replace("0.png,cat", "0.png,cat long_hair", 1),
        skip(cat=5, dog=6),
    ),
    table(
        "several labels",
        "file,label\n" + "".join(map("{},{}\n".format, PETS, ["a b", "a c", "b c", "a b c"] * 3)),
        ONE_LABEL,
    ),
    table(
        "'-1' could be a class",
        sheet("file,label", "{name},{dog}").replace("0.png,0", "0.png,-1", 1),
        exclude(**{"0": 5, "1": 6}),
        as_class(**{"-1": 1, "0": 5, "1": 6}),
    ),
    Case(
        "is unlabelled",
        [FLAT, "x.png", {"train.csv": LABELS, "val.csv": "file,label\nx.png,-1"}],
        [
            rewrite("Give its rows labels", "val.csv", "file,label\nx.png,cat"),
            instead("leave its table out", "val.csv"),
        ],
    ),
    Case(
        "a column of .*: 'dx'",
        [
            [f"scans_{number % 2}/{name}" for number, name in enumerate(PETS)],
            {"a.csv": sheet("lesion,image_id,dx,age", "L{id},{id},{label},{id}")},
        ],
        [column(), exclude(scans_0=6, scans_1=6)],
    ),
    table(
        "line 2: This row has no image",
        LABELS.replace("\n0.png", "\n"),
        rewrite("Give it an image"),
        skip(cat=5, dog=6),
    ),
    table(
        "'Unlabeled' could be a class",
        sheet("file,cat,dog,Unlabeled", "{name},{cat},{dog},0").replace(
            "\n0.png,1,0,0", "\n0.png,0,0,1"
        ),
        exclude(cat=5, dog=6),
        as_class(cat=5, dog=6, Unlabeled=1),
    ),
    table(
        "in the split 'later'",
        sheet("file,label,split", "{name},{label},train") + "0.png,cat,later",
        rewrite("Write train", content=sheet("file,label,split", "{name},{label},train")),
    ),
    table(
        "no train split",
        sheet("file,label,split", "{name},{label},test"),
        rewrite(r"Add one\.", content=sheet("file,label,split", "{name},{label},train")),
    ),
    table(
        "--images",
        LABELS,
        Remedy("Check the path", options={"images": Path("images")}),
        images=Path("typo"),
    ),
    Case(
        "names no image file",
        [FLAT, {"far/a.csv": sheet("id,label", "{id},{label}")}],
        [
            rewrite("an image's path", "far/a.csv", sheet("id,label", "../images/{name},{label}")),
            Remedy("--images DIR", options={"images": Path("images")}),
        ],
        "far/a.csv",
    ),
    Case(
        "None of the images",
        [FLAT, {"far/a.csv": LABELS}],
        [Remedy("--images DIR", options={"images": Path("images")})],
        "far/a.csv",
    ),
    Case(
        "could name .*images/0.png or .*small/0.png",
        [FLAT, each("small/{name}"), {"a.csv": LABELS}],
        [
            rewrite(
                "Write each path in full", content=sheet("file,label", "images/{name},{label}")
            ),
            Remedy("--images DIR", options={"images": Path("images")}),
        ],
        "a.csv",
    ),
    Case(
        "in no split's folder",
        [
            each("train/{name}"),
            "test/x.png",
            "more/y.png",
            {
                "a.csv": sheet("file,label", "train/{name},{label}")
                + "test/x.png,cat\nmore/y.png,cat"
            },
        ],
        [
            rewrite(
                "Add a column 'split'",
                content=sheet("file,label,split", "train/{name},{label},train")
                + "more/y.png,cat,test",
            ),
        ],
        "a.csv",
    ),
    Case(
        "not UTF-8",
        [CLASSES, {"a.csv": sheet("file,label", "{label}/{name},{label}").encode("utf-16")}],
        [SAVE_AS_CSV, exclude()],
    ),
    Case(
        "both list images",
        [FLAT, {"a.csv": LABELS, "b.csv": "file,label\nx.png,cat"}, "images/x.png"],
        [
            Remedy("NAME=PATH", give="a.csv"),
            exclude(),
            instead(
                "join them", "b.csv", {"a.csv": LABELS + "x.png,cat"}, classes={"cat": 7, "dog": 6}
            ),
        ],
    ),
    Case(
        "may be different tasks",
        [dict.fromkeys(["a/train.parquet", "b/train.parquet"], parquet(EMBEDDED))],
        [Remedy("NAME=PATH", give="a"), exclude()],
    ),
    Case(
        "Only 2 of the 3 shards",
        [{f"train-{n}-of-3.parquet": parquet(EMBEDDED) for n in (0, 2)}],
        [
            rewrite("Fetch the rest", "train-1-of-3.parquet", parquet(EMBEDDED), cat=18, dog=18),
            Remedy(
                "rename these",
                ["train-0-of-3.parquet", "train-2-of-3.parquet"],
                [{f"train-{n}.parquet": parquet(EMBEDDED) for n in (0, 2)}],
                classes={"cat": 12, "dog": 12},
            ),
        ],
    ),
    Case(
        "names of the folders",
        [CLASSES, {"a.csv": sheet("file,the kind", "{name},k{cat}")}],
        [column(k0=6, k1=6), exclude()],
    ),
    Case(
        "names of the folders",
        [CLASSES, {"a.csv": sheet("file,x,y", "{name},{cat},{dog}")}],
        [column(x=6, y=6), exclude()],
    ),
    Case(
        "names of the folders",
        [CLASSES, {"a.csv": LABELS.replace("\n0.png,cat", "")}],
        [column(cat=5, dog=6), exclude()],
    ),
    Case(
        "line 2 differs from its image's folder",
        [CLASSES, {"metadata.csv": LABELS.replace("0.png,cat", "0.png,dog", 1)}],
        [column(cat=5, dog=7), exclude()],
    ),
    Case(
        "names of the folders",
        [CLASSES, {"train.parquet": parquet(EMBEDDED * 2)}],
        [column(cat=12, dog=12), exclude()],
    ),
]


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize(
    ("case", "remedy"),
    [
        pytest.param(case, remedy, id=f"{case.cause}: {remedy.advice}")
        for case in FOLDERS + EXPORTS + TABLES
        for remedy in case.remedies
    ],
)
def test_the_data_is_read_once_a_remedy_is_followed(tmp_path, monkeypatch, case, remedy):
    monkeypatch.chdir(root := write(tmp_path / "pets", *case.files))
    message = refusal(root / case.give, case.cause, **case.options)
    assert re.search(remedy.advice, message)

    for name in remedy.remove:
        remove(root / name)
    write(root, *remedy.add)
    source = root / (case.give if remedy.give is None else remedy.give)
    options = case.options | remedy.options
    if remedy.flag:
        options |= offered(message, remedy.flag, remedy.choice)

    assert "matches nothing" not in " ".join(surveyed(source, **options).notes)
    samples = IMAGES.training_samples(Data(source, **options))
    assert Counter(sample.truth for sample, held_out in samples if not held_out) == remedy.classes


@pytest.mark.parametrize(
    ("files", "options", "advice", "code"),
    [
        (["no_label/x.png"], {}, "`as_class=['no_label']`", "invalid_input"),
        (["x.png", "y.jpg"], {}, "`exclude=['./*.jpg', './*.png']`", "invalid_input"),
        (
            [{"a.csv": sheet("file,kind", "{name},k{cat}")}],
            {},
            "`columns={'label': 'kind'}`",
            "invalid_input",
        ),
        ([{"a.csv": LABELS}], {"images": Path("typo")}, "`images`", "invalid_option"),
        (
            [{"a.csv": LABELS}],
            {"columns": {"image": "typo"}},
            "`columns={'image': 'NAME'}`",
            "invalid_option",
        ),
        ([], {"columns": {"lable": "x"}}, "image, label, split", "invalid_option"),
        (
            [{"a.csv": LABELS.replace("0.png,cat", "0.png,", 1)}],
            {},
            "`skip_unreadable=True`",
            "invalid_input",
        ),
    ],
)
def test_in_python_a_refusal_names_arguments_and_has_a_code(tmp_path, files, options, advice, code):
    with pytest.raises(ExpertGateError, match=re.escape(advice)) as caught:
        surveyed(write(tmp_path, CLASSES, *files), **options)
    assert (caught.value.code, " --" in str(caught.value)) == (code, False)


@pytest.mark.parametrize("is_mended", [True, False], ids=["Mend it", "remove it"])
def test_a_broken_link_is_mended_or_removed(tmp_path, is_mended):
    root = write(tmp_path / "pets", CLASSES)
    (root / "eel").symlink_to(tmp_path / "drive")
    refusal(root, "eel is a link to nothing. Mend it, or remove it")
    write(tmp_path, "drive/x.png") if is_mended else (root / "eel").unlink()
    assert read(root) == BY_NAME + [("x.png", "eel")] * is_mended


@pytest.mark.parametrize(
    ("first", "second", "is_noted"),
    [
        ("Boeing 737", "Boeing 747", False),
        ("golden retriever", "labrador retriever", False),
        ("-1", "1", False),
        ("boot", "ankle boot", True),
        ("clear primary", "clear primary water", True),
    ],
)
def test_labels_that_may_be_ordinary_are_read(tmp_path, first, second, is_noted):
    labels = LABELS.replace("cat", first).replace("dog", second)
    found = surveyed(write(tmp_path, FLAT, {"a.csv": labels}))
    assert found.classes == {first, second}
    assert ["is taken as one class" in note for note in found.notes] == [True] * is_noted


@pytest.mark.parametrize(
    "content",
    [
        sheet("file,caption,size", "{name},Photo {id},{id}"),
        sheet("file,pet,site", "{name},k{cat},x").replace("0,x", "0,y", 2),
        sheet("file,w,h", "{name},64,48").replace("64,48", "32,24", 3),
    ],
    ids=["captions", "agreeing", "sizes"],
)
def test_a_table_with_no_other_labels_does_not_block_class_folders(tmp_path, content):
    assert read(write(tmp_path, CLASSES, {"a.csv": content})) == BY_NAME


def test_a_label_studio_taxonomy_gives_its_path_as_the_label(tmp_path):
    rows = sheet("image,taxonomy", '{name},"[{{""taxonomy"": [[""pet"", ""{label}""]]}}]"')
    assert surveyed(write(tmp_path, FLAT, {"a.csv": rows})).classes == {"pet/cat", "pet/dog"}


def test_splits_inside_declared_classes_are_merged_with_a_note(tmp_path):
    write(tmp_path, each("{label}/train/{name}"), "cat/test/x.png", "dog/test/y.png")
    [note] = surveyed(tmp_path, as_class=["cat"]).notes
    assert "test images are trained on" in note


def test_an_empty_class_folder_is_noted(tmp_path):
    (write(tmp_path, CLASSES) / "eel").mkdir()
    [note] = surveyed(tmp_path).notes
    assert note.endswith("eel.")


def test_a_file_that_is_in_two_classes_is_named_before_training(tmp_path):
    write(tmp_path, CLASSES, "dog/0.png", {"dog/1.png": PNG + b"another"})
    [note] = surveyed(tmp_path).notes
    assert f"1, such as {tmp_path}/cat/0.png and {tmp_path}/dog/0.png" in note


def test_pixels_that_are_in_two_classes_are_named_by_a_file():
    [note] = data_warnings(
        "image", "xxyy", "abac", [0] * 4, [False] * 4, ["x/1.png", "x/2", "y/3", "y/4"]
    )
    assert "(x/1.png)" in note


def test_an_empty_folder_of_inputs_is_given_images(tmp_path):
    with pytest.raises(ExpertGateError, match="Give images, or a folder of them"):
        list(read_inputs(Data(tmp_path)))
    assert len(list(read_inputs(Data(write(tmp_path, FLAT))))) == 12


PAIRS = [(PNG, label) for label in PETS.values()]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([PNG] * 12, r"Give \(image, label\) pairs"),
        ([], "no training images. Add some"),
        (iter(PAIRS), "in a list"),
        ([(1.5, "cat"), *PAIRS], "Give PIL or NumPy images"),
    ],
)
def test_objects_are_read_as_a_list_of_pairs(source, message):
    refusal(source, message)
    assert surveyed(PAIRS).samples == 12


def test_a_torch_datasets_item_is_mended_or_dropped(tmp_path):
    write(tmp_path, CLASSES, {"cat/0.png": ""})
    refusal(dataset := ImageFolder(tmp_path), "Mend or drop the item")
    assert surveyed(Subset(dataset, range(1, 12))).samples == 11
    assert surveyed(ImageFolder(write(tmp_path, CLASSES))).samples == 12


def test_a_torchvision_data_set_is_read_by_its_name_from_files_put_in_place(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(MNIST, "mirrors", [f"file://{tmp_path}/absent/"])
    refusal("torchvision:MINST", "Choose from .* MNIST")
    with pytest.raises(ExpertGateError, match=f"put its files in {tmp_path}/datasets") as caught:
        surveyed("torchvision:MNIST")
    assert caught.value.code == "download_failed"
    images = struct.pack(">4I", 0x803, 12, 2, 2) + bytes(range(48))
    labels = struct.pack(">2I", 0x801, 12) + bytes([0, 1] * 6)
    for split in ("train", "t10k"):
        files = {f"{split}-images-idx3-ubyte": images, f"{split}-labels-idx1-ubyte": labels}
        write(tmp_path / "datasets/MNIST/raw", files)
    assert surveyed("torchvision:MNIST").samples == 12
