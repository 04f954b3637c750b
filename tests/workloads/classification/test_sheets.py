import pytest

from workloads.base import Data
from workloads.classification.data.sources import read_inputs, read_split
from workloads.errors import ExpertGateError

LABELS = ["007", "NA", "t-shirt/top", "café"]
CLEAN = "path,label\n" + "".join(f"photos/{n}.png,{label}\n" for n, label in enumerate(LABELS))
FORMS = {
    "clean": CLEAN,
    "from Excel": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "a title": "Birds, as seen in spring\n,\n" + CLEAN,
    "empty rows and columns": CLEAN.replace("\n", ",,\n,,,\n\n"),
    "capitals": CLEAN.replace("path,label", "File Name,CLASS"),
    "other names": CLEAN.replace("path,label", "picture,species"),
    "no header": CLEAN.partition("\n")[2],
    "backslashes": CLEAN.replace("photos/", "photos\\"),
    "bare names": CLEAN.replace("photos/", ""),
    "a repeated header": CLEAN.replace("photos/2", "path,label\nphotos/2"),
}


def write(root, text, name="labels.csv", folders=("photos",)):
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
        for number in range(4):
            (root / folder / f"{number}.png").touch()
    (root / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return root / name


def read(source, split="train", **columns):
    return [(sample.load(), sample.truth) for sample in read_split(Data(source, columns), split)]


@pytest.mark.parametrize("form", FORMS)
def test_a_sheet_as_people_save_it_reads_as_the_clean_one(tmp_path, form):
    sheet = write(tmp_path, FORMS[form])
    paths = [tmp_path / "photos" / f"{number}.png" for number in range(4)]
    assert read(sheet) == read(tmp_path) == list(zip(paths, LABELS, strict=True))
    assert [sample.name for sample in read_inputs(Data(sheet))] == list(map(str, paths))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace("NA", ""), "line 3 has no usable label"),
        (CLEAN.replace("NA", "N, A"), "line 3 has more cells"),
        (CLEAN.replace("NA", '"NA'), "stray quote"),
        ("path,site,kind\n0.png,a,b\n", "`columns={'label': 'NAME'}`"),
        ("path,label,Label \n0.png,a,b\n".replace(",label", ",LABEL"), "two columns named"),
        ("path,label,split\n0.png,a,train\n1.png,a,later\n", "line 3 is in the split 'later'"),
        ("id,label\n17,a\n", "names no image file"),
        ("", "names no image file"),
    ],
)
def test_a_doubtful_sheet_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(ExpertGateError, match=message):
        read(write(tmp_path, text))


def test_the_label_column_can_be_named(tmp_path):
    sheet = write(tmp_path, "path,label,kind\n0.png,a,b\n")
    assert read(sheet, label="kind")[0][1] == "b"
    with pytest.raises(ExpertGateError, match="no 'knid' column, only 'path', 'label', 'kind'"):
        read(sheet, label="knid")


@pytest.mark.parametrize(
    "sheets",
    [
        {"all.csv": "file,label,Split\ntrain/0.png,a,Train\ntest/0.png,b,TEST\n"},
        {"all.csv": "file,label\ntrain/0.png,a\ntest/0.png,b\n"},
        {"train.csv": "file,label\n0.png,a\n", "test.tsv": "file\tlabel\n0.png\tb\n"},
        {"train/metadata.csv": "file_name,label\n0.png,a", "test/metadata.csv": "0.png,b"},
    ],
)
def test_test_rows_are_never_trained_on(tmp_path, sheets):
    for name, text in sheets.items():
        write(tmp_path, text, name, ["train", "test"])
    assert read(tmp_path) == [(tmp_path / "train/0.png", "a")]
    assert read(tmp_path, "test") == [(tmp_path / "test/0.png", "b")]


def test_a_sheet_beside_class_folders_must_be_asked_for(tmp_path):
    sheet = write(tmp_path, "path,label\nleft/0.png,a\n", folders=["left", "right"])
    with pytest.raises(ExpertGateError, match="could be the names of the folders"):
        read(tmp_path)
    assert read(sheet) == [(tmp_path / "left/0.png", "a")]
    with pytest.raises(ExpertGateError, match=r"could name .*left/0.png or .*right/0.png"):
        read(write(tmp_path, "path,label\n0.png,a\n", folders=[]))
