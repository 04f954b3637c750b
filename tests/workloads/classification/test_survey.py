import os

import pytest
from torchvision.datasets import ImageFolder

from orchestrator.store.store import Store
from tests.support import glyphs, learn_here, write_folders
from workloads.base import Data
from workloads.classification.workload import Classification
from workloads.errors import ExpertGateError


def surveyed(source, **options):
    return Classification.survey(Data(source, **options), lambda _: None)


@pytest.fixture
def torn(tmp_path):
    root = write_folders(tmp_path / "torn", glyphs("01", 8))
    (root / "1/9.png").write_bytes((root / "1/9.png").read_bytes()[:60])
    (root / "0/gone.png").symlink_to("nowhere")
    return root


def test_unreadable_images_are_named_and_skipped_only_when_asked(torn, blank):
    with pytest.raises(
        ExpertGateError, match=r"(?s)0/gone\.png: .*1/9\.png: .*skip_unreadable=True"
    ):
        surveyed(torn)
    found = surveyed(torn, skip_unreadable=True)
    assert (found.samples, len(found.skipped)) == (15, 2)
    task = learn_here(blank, "torn", torn, skip_unreadable=True, depth=0)
    assert task.details["samples"] == 15


def test_an_item_that_a_torch_dataset_cannot_load_is_named(torn):
    with pytest.raises(ExpertGateError, match="#8: It cannot be read"):
        surveyed(ImageFolder(torn))


def test_a_whole_class_is_not_skipped(torn):
    (torn / "2").mkdir()
    (torn / "2/1.jpg").touch()
    with pytest.raises(ExpertGateError, match="No training image of the class '2'"):
        surveyed(torn, skip_unreadable=True)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("robin", "Robin", "spelled in two ways"),
        ("caf\xe9", "cafe\u0301", "spelled in two ways"),
        ("robin", os.fsdecode(b"caf\xe9"), "not UTF-8"),
    ],
    ids=["case", "accent", "bytes"],
)
def test_doubtful_class_names_are_refused(first, second, message):
    pairs = [(image, first if label == "0" else second) for image, label in glyphs("01", 6)]
    with pytest.raises(ExpertGateError, match=message):
        surveyed(pairs)
    assert surveyed(glyphs("aA", 6)).classes == {"a", "A"}


def test_a_class_of_one_image_is_learned_and_reported(blank):
    task = learn_here(blank, "few", glyphs("0", 12) + glyphs("1", 2) + glyphs("7", 1), depth=0)
    [note] = Store(blank).snapshot().task("few").notes
    assert (task.details["classes"], "not measured: '7'." in note) == (["0", "1", "7"], True)


def test_a_fingerprint_follows_images_and_labels_but_not_their_order_or_place(tmp_path):
    def fingerprint(source):
        return surveyed(source).fingerprint

    pairs = glyphs("01", 6)
    changed = [pairs[1:], [(pairs[0][0], "1"), *pairs[1:]], glyphs("01", 6, seed=1)]
    assert fingerprint(pairs) == fingerprint(pairs[::-1]) not in set(map(fingerprint, changed))
    here, there = write_folders(tmp_path / "a", pairs), write_folders(tmp_path / "b", pairs[::-1])
    assert fingerprint(here) == fingerprint(there)
