import csv
import io
import json

import datasets
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.workloads.classification.layouts import write
from workloads.base import Data
from workloads.errors import ExpertGateError
from workloads.text.sources import TEXTS, read_inputs
from workloads.text.texts import to_text
from workloads.text.workload import Text

TEXTS_AS_TYPED = [
    'She said "no", twice; then left',
    '"Quoted" at the start',
    "two\nlines\n\nand a gap",
    "👩‍👩‍👧 🙂",
    "配送はいつですか",
    "أين طلبي؟",
    "=1+1",
    "a\ttab | a bar\nand a line",
    "NA",
    "007",
    "label",
    "x" * 200_000,
]
PAIRS = [(text, "ab"[n % 2]) for n, text in enumerate(TEXTS_AS_TYPED)]
FRAME = pd.DataFrame(PAIRS, columns=["text", "label"])


def read(source, split="train", **options):
    samples = TEXTS.layout(Data(source, **options)).read(split)
    return [(to_text(sample.load()), sample.truth) for sample in samples]


def survey(source, **options):
    return Text.survey(Data(source, **options), lambda _: None)


def sheet(rows, **format):
    csv.writer(file := io.StringIO(), **format).writerows(rows)
    return file.getvalue()


FILES = {
    "plain.csv": sheet([("text", "label"), *PAIRS]),
    "semicolons.csv": "\ufeffsep=;\r\n" + sheet([("Text", " LABEL"), *PAIRS], delimiter=";"),
    "titled.csv": sheet([("Tickets, by label", ""), (), ("text", "label"), *PAIRS, ("", "")]),
    "wide.CSV": sheet([("", "Intent", "Utterance", ""), *((0, b, a, "") for a, b in PAIRS)]),
    "tabs.tsv": sheet([("text", "label"), *PAIRS], delimiter="\t"),
    "excel.txt": sheet([("text", "label"), *PAIRS], delimiter="\t"),
    "lines.jsonl": "\n".join(
        json.dumps(row, ensure_ascii=False) for row in FRAME.to_dict("records")
    ),
    "list.json": FRAME.to_json(orient="records"),
    "table.parquet": FRAME.to_parquet(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_text_comes_through_a_file_whole(tmp_path, name):
    assert read(write(tmp_path, {name: FILES[name]}) / name) == PAIRS


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0")), min_size=1))
def test_any_text_survives_a_sheet(tmp_path_factory, texts):
    pairs = [(text.strip(), "a") for text in texts if text.strip()]
    root = write(tmp_path_factory.mktemp("any"), {"t.csv": sheet([("text", "label"), *pairs])})
    assert read(root / "t.csv") == pairs


def hugging_face():
    dataset = datasets.Dataset.from_list(FRAME[::-1].to_dict("records"))
    return dataset.class_encode_column("label").select(range(len(PAIRS))[::-1])


@pytest.mark.parametrize(
    "make",
    [
        lambda: PAIRS,
        lambda: FRAME.set_index(FRAME.index[::-1]),
        lambda: FRAME.astype("category"),
        lambda: FRAME.to_dict("records"),
        lambda: (FRAME["text"], FRAME["label"].to_numpy()),
        lambda: FRAME.to_numpy(),
        hugging_face,
        lambda: (hugging_face()["text"], list(FRAME["label"])),
        lambda: datasets.DatasetDict(train=hugging_face(), test=hugging_face().select([0])),
    ],
)
def test_objects_give_the_same_task_as_a_file(make, tmp_path):
    file = write(tmp_path, {"t.csv": FILES["plain.csv"]}) / "t.csv"
    assert (read(make()), survey(make()).fingerprint) == (PAIRS, survey(file).fingerprint)


def test_class_folders_have_splits_and_may_have_a_readme(tmp_path):
    files = {f"train/{label}/{n}.txt": f"{text}\n" for n, (text, label) in enumerate(PAIRS)}
    write(tmp_path, files, {"test/a/0.TXT": "\ufeffheld out", "train/README.txt": "about"})
    assert (sorted(read(tmp_path)), read(tmp_path, "test")) == (sorted(PAIRS), [("held out", "a")])


def test_splits_come_from_a_column_or_from_the_files_names(tmp_path):
    write(tmp_path, {"one.csv": "text,label,Split\nx,a,Train\ny,b,val\nz,a,TEST\n"})
    write(tmp_path / "two", {f"{s}.csv": f"text,label\n{s},a\n" for s in ("train", "test", "all")})
    splits = [read(tmp_path / "one.csv", split) for split in ("train", "validation", "test")]
    assert splits == [[("x", "a")], [("y", "b")], [("z", "a")]]
    assert read(tmp_path / "two", "test") == [("test", "a")]


@pytest.mark.parametrize("texts", [['"open', "shut"], ['"great" film', 'a 5" nail']])
def test_a_tsv_with_no_quoting_keeps_its_quotes_and_its_rows(tmp_path, texts):
    write(tmp_path, {"t.tsv": "sentence\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)})
    assert read(tmp_path / "t.tsv") == [(text, "1") for text in texts]


def test_a_column_of_names_is_preferred_to_one_of_numbers():
    assert read(pd.DataFrame({"text": ["x"], "label": [3.0], "label_text": ["a"]})) == [("x", "a")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('text,label\nfine,a\n"open,a\nnext,b\n', "starts at line 3"),
        ("text,label\nwell, then,a\n", "line 2 has more cells"),
        ("Frage,Klasse\nx,a\n", "no 'text' column, only 'Frage', 'Klasse'"),
        ("question,body,label\nx,y,a\n", "could be the column 'question' or 'body'"),
        ("text,category,intent\nx,a,c\ny,a,d\n", "could be the column 'category' or 'intent'"),
        ("text,label\nx,\n", "line 2: It has no usable label"),
        ("text,label\n ,a\n", "line 2: The text is empty"),
        ("text,label\nx,unlabelled\n", "could be a class"),
        ("text,label\ncafé,a\n".encode("cp1252"), "not UTF-8"),
        ("", "is empty"),
        ('text\tlabel\n"open\t1\nshut"\t2\n', "quote that closes at line 3"),
        ("Subject,Type\nx,problem\ny,question\nz,problem\n", "only 'Subject', 'Type'"),
    ],
)
def test_a_doubtful_sheet_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(ExpertGateError, match=message):
        survey(write(tmp_path, {"t.csv": content}) / "t.csv")


def test_bad_rows_can_be_skipped_and_columns_named():
    rows = [*PAIRS, (None, "a"), ("no label", None), ("two labels", ["a", "b"])]
    frame, columns = pd.DataFrame(rows, columns=["q", "a"]), {"text": "q", "label": "a"}
    found = survey(frame, columns=columns, skip_unreadable=True)
    assert (found.samples, len(found.skipped)) == (len(PAIRS), 3)


def test_a_named_file_has_a_text_on_each_line_and_a_folders_files_one_each(tmp_path):
    write(
        tmp_path,
        {"in/a.txt": "\ufeffone, two\r\nthree\r\n\r\n", "one.csv": "Text\na, b; c\nText\n"},
        {"old.txt": "a\rb\r", "a.png": b"\x89PNG\r\n\x1a\n"},
    )

    def texts(name):
        return [to_text(each.load()) for each in read_inputs(Data(tmp_path / name))]

    assert texts("in/a.txt") == ["one, two", "three"]
    assert texts("in") == ["one, two\r\nthree"]
    assert texts("one.csv") == ["a, b; c", "Text"]
    assert texts("old.txt") == ["a", "b"]
    with pytest.raises(ExpertGateError, match="not UTF-8"):
        list(read_inputs(Data(tmp_path / "a.png")))
