import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

from tests.support import encoded, glyphs, write_folders
from workloads.base import Data
from workloads.classification.data.sources import read_inputs, read_split
from workloads.errors import ExpertGateError

PNG = encoded(glyphs("0", 1)[0][0])


def tree(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(PNG)
    return root


def table(path, labels, names=None, columns=("image", "label")):
    path.parent.mkdir(parents=True, exist_ok=True)
    images = [{"bytes": PNG, "path": "never-opened.png"}] * len(labels)
    features = {"info": {"features": {columns[1]: {"_type": "ClassLabel", "names": names}}}}
    metadata = {"huggingface": json.dumps(features)} if names else None
    pq.write_table(pa.table([images, labels], names=columns, metadata=metadata), path)
    return path


def labels(source, split="train", **columns):
    return [sample.truth for sample in read_split(Data(source, columns), split)]


def test_each_split_is_read_alone_in_any_letter_case(tmp_path):
    tree(tmp_path, "Train/a/1.PNG", "Train/a/nested/2.png", "VAL/b/1.jpg", "test/c/1.png")
    splits = [labels(tmp_path, split) for split in ("train", "validation", "test")]
    assert splits == [["a", "a"], ["b"], ["c"]]


@pytest.mark.parametrize("form", ["seg_{0}/seg_{0}", "{0}ing_set", "my{0}", "{0}Images"])
def test_a_split_may_be_one_word_of_a_folders_name(tmp_path, form):
    train, test = (form.format(s.title() if form[0] == "m" else s) for s in ("train", "test"))
    tree(tmp_path, f"{train}/a/1.png", f"{test}/b/1.png", "unlabelled/1.png")
    assert (labels(tmp_path), labels(tmp_path, "test")) == (["a"], ["b"])


def test_classes_whose_names_mention_a_split_stay_classes(tmp_path):
    tree(tmp_path, "bullet_train/1.png", "steam_train/1.png")
    assert labels(tmp_path) == ["bullet_train", "steam_train"]


def test_plain_folders_serve_as_train_or_test(tmp_path):
    tree(tmp_path, "bus/1.png", "train/1.png")
    assert labels(tmp_path) == labels(tmp_path, "test") == ["bus", "train"]
    assert labels(tmp_path, "validation") == []


def test_litter_is_neither_class_nor_sample(tmp_path):
    tree(tmp_path, "a/1.png", "a/._1.png", ".ipynb_checkpoints/1.png", "__MACOSX/a/1.png")
    for name in ("a/Thumbs.db", "a/.DS_Store", "notes.txt", "classes.csv"):
        (tmp_path / name).write_text("P1 is,not an image")
    (tmp_path / "a" / "loop").symlink_to(tmp_path / "a")
    assert labels(tmp_path) == ["a"]
    assert len(list(read_inputs(Data(tmp_path)))) == 1


def test_a_class_is_not_lost_because_none_of_its_pictures_can_be_read(tmp_path):
    tree(tmp_path, "a/1.png", "b/1.png", "boxes/1.xml")
    for name in ("a/1.CR3", "boxes/1.xml"):
        (tmp_path / name).write_text("not for Pillow")
    assert labels(tmp_path) == ["a", "b"]
    (tmp_path / "c").mkdir()
    (tmp_path / "a/1.CR3").rename(tmp_path / "c/1.CR3")
    with pytest.raises(ExpertGateError, match=r"c holds only files .* such as 1\.CR3"):
        labels(tmp_path)


def test_training_data_is_never_evaluated_in_place_of_a_missing_test_split(tmp_path):
    with pytest.raises(ExpertGateError, match="no test split"):
        labels(tree(tmp_path, "train/a/1.png", "val/a/1.png"), "test")


def test_parquet_shards_are_joined_and_their_integers_named(tmp_path):
    names, columns = ["007", "t-shirt/top"], ("img", "fine_label")
    table(tmp_path / "data" / "train-00000-of-00002.parquet", [1], names, columns)
    table(tmp_path / "data" / "train-00001-of-00002.parquet", [0], names, columns)
    table(tmp_path / "test" / "0000.parquet", ["café"])
    assert labels(tmp_path) == ["t-shirt/top", "007"]
    assert labels(tmp_path, "test") == ["café"]
    assert [sample.load() for sample in read_inputs(Data(tmp_path))] == [PNG] * 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["a", None],), "#1 has no usable label"),
        (([0, -1], ["a"]), "#1 has no usable label"),
        ((["a"], None, ("photo", "kind")), "no 'image' column, only 'photo', 'kind'"),
    ],
)
def test_parquet_without_labels_is_refused(tmp_path, arguments, message):
    with pytest.raises(ExpertGateError, match=message):
        labels(table(tmp_path / "x.parquet", *arguments))


def test_a_torch_dataset_keeps_its_class_names(tmp_path):
    dataset = ImageFolder(write_folders(tmp_path, glyphs("XY", 2)))
    assert labels(Subset(dataset, [3, 0])) == ["Y", "X"]
    with pytest.raises(ExpertGateError, match="more than once"):
        labels(iter(glyphs("XY", 2)))


def test_an_image_with_any_extension_or_none_is_a_sample(tmp_path):
    assert labels(tree(tmp_path, "a/1", "a/2.dat", "b/3.png.bak")) == ["a", "a", "b"]


def test_links_are_followed_and_a_broken_one_is_named(tmp_path):
    tree(tmp_path, "far/1.png", "task/a/1.png")
    (tmp_path / "task/b").symlink_to(tmp_path / "far")
    (tmp_path / "task/a/2.png").symlink_to(tmp_path / "far/1.png")
    assert labels(tmp_path / "task") == ["a", "a", "b"]
    (tmp_path / "task/a/up").symlink_to("..")
    tree(tmp_path, "task/@eaDir/1.png")
    assert labels(tmp_path / "task") == ["a", "a", "b"]
    (tmp_path / "task/c").symlink_to(tmp_path / "unmounted")
    with pytest.raises(ExpertGateError, match="task/c is a link to nothing"):
        labels(tmp_path / "task")


@pytest.mark.parametrize("cell", [PNG, "1.png", {"path": "1.png"}], ids=type)
def test_parquet_holds_bytes_paths_or_structs_in_columns_that_can_be_named(tmp_path, cell):
    columns = {"id": [7], "photo": [cell], "kind": ["NA"]}
    pq.write_table(pa.table(columns), path := tree(tmp_path, "1.png") / "x.parquet")
    [sample] = read_split(Data(path, {"image": "Photo", "label": "kind"}), "train")
    assert (sample.truth, sample.load() in (PNG, tmp_path / "1.png")) == ("NA", True)
    with pytest.raises(ExpertGateError, match="The roles are: image, label, split"):
        labels(path, lable="kind")
