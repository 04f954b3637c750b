import shutil

import pytest
from PIL import Image, ImageFilter

from orchestrator import Ensemble, ExpertGateError
from orchestrator.discovery import discover
from tests.support import files_of, glyphs, learn_here, shapes, stripes, waves, write_folders

FAMILIAR = shapes(15, seed=3) + stripes(10, seed=3) + glyphs("017", 10, seed=3)


@pytest.fixture
def ensemble(learned_copy):
    return Ensemble.open(learned_copy)


def classes_in(group):
    return {name.split("/")[-2] for name in group["inputs"]}


def test_the_folders_can_be_renamed_and_learned(ensemble, tmp_path):
    stream = write_folders(tmp_path / "stream", FAMILIAR + waves(["red", "blue"], 15))
    Image.new("RGB", (48, 48), "green").save(stream / "red" / "stray.png")
    (stream / "red" / "broken.png").write_bytes(b"junk")
    warned, output = [], tmp_path / "groups"
    groups = ensemble.discover(stream, output=output, warn=lambda name, _: warned.append(name))

    assert sorted((*classes_in(own), len(own["inputs"])) for own in groups) == [
        ("blue", 15),
        ("red", 15),
    ]
    assert warned == [str(stream / "red" / "broken.png")]
    [note] = learn_here(ensemble.path, "hasty", output, depth=0, namespace="other").notes
    assert "names that `discover` gave them: unnamed-1, unnamed-2" in note
    for own in groups:
        (output / own["group"]).rename(output / classes_in(own).pop())
    task = learn_here(ensemble.path, "waves", output, depth=0)
    assert (task.classes, task.details["samples"]) == (["blue", "red"], 30)
    assert ensemble.discover([image for image, _ in waves(["red", "blue"], 15, seed=1)]) == []


def test_familiar_inputs_make_no_group(ensemble):
    assert ensemble.discover(files_of(FAMILIAR)) == []


def test_a_new_class_a_new_style_and_a_new_task_are_told_apart(ensemble):
    ensemble.remove("stripes")
    [other] = ensemble.discover([image for image, _ in stripes(7)], groups=1)
    assert other["kind"] == "new_task"
    [letter] = ensemble.discover([image for image, _ in glyphs("W", 20)], groups=1)
    assert (letter["nearest"], letter["kind"]) == ("digits", "new_class")
    blurred = [image.filter(ImageFilter.GaussianBlur(2.5)) for image, _ in shapes(20, seed=4)[:20]]
    [style] = ensemble.discover(blurred, groups=1)
    assert (style["nearest"], style["nearest_label"], style["kind"]) == (
        "shapes",
        "triangle",
        "new_style",
    )


def test_inputs_from_a_zip_or_from_memory_are_written_as_files(ensemble, tmp_path):
    folder = write_folders(tmp_path / "stream", waves(["red"], 10))
    archive = shutil.make_archive(tmp_path / "stream", "zip", folder)
    images = [image for image, _ in waves(["blue"], 8)]
    red, blue = ensemble.discover(archive, images, output=tmp_path / "groups")
    assert all(name.startswith(archive) for name in red["inputs"])
    copies = {path.read_bytes() for path in (tmp_path / "groups" / red["group"]).iterdir()}
    assert copies == {path.read_bytes() for path in folder.rglob("*.png")}
    saved = {Image.open(path).tobytes() for path in (tmp_path / "groups" / blue["group"]).iterdir()}
    assert saved == {image.tobytes() for image in images}


def test_what_cannot_work_is_refused(ensemble, tmp_path, monkeypatch):
    with pytest.raises(ExpertGateError, match="not an empty folder"):
        ensemble.discover(files_of(FAMILIAR), output=tmp_path)
    with pytest.raises(ExpertGateError, match="No input can be read"):
        ensemble.discover(tmp_path / "typo")
    monkeypatch.setattr(discover, "MAX_INPUTS", 10)
    with pytest.raises(ExpertGateError, match="over 10 inputs"):
        ensemble.discover(files_of(FAMILIAR))
