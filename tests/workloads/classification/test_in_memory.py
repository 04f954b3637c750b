import datasets
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from orchestrator import Ensemble, ExpertGateError
from tests.support import encoded, stripes
from workloads.base import Data
from workloads.classification.data.sources import read_inputs, read_split
from workloads.reading.images import to_pixels

IMAGES, NAMES = map(list, zip(*stripes(2), strict=True))
ARRAY = np.stack(IMAGES)


def hugging_face(*_):
    features = datasets.Features(
        img=datasets.Image(), label=datasets.ClassLabel(names=["90", "45", "0"])
    )
    return datasets.Dataset.from_dict({"img": IMAGES, "label": NAMES}, features)


def paths(folder):
    for number, image in enumerate(IMAGES):
        image.save(folder / f"{number}.png")
    return pd.DataFrame({"path": sorted(folder.iterdir()), "label": NAMES})


@pytest.mark.parametrize(
    "make",
    [
        lambda _: (ARRAY, np.array(NAMES, int)),
        lambda _: (ARRAY / 255, NAMES),
        lambda _: list(zip(ARRAY.astype(int), NAMES, strict=True)),
        lambda _: pd.DataFrame({"image": list(ARRAY), "label": np.array(NAMES, int)}),
        lambda _: pd.DataFrame({"image": IMAGES, "label": pd.Categorical(NAMES)}),
        lambda _: pd.DataFrame({"image": list(map(encoded, IMAGES)), "label": NAMES}),
        paths,
        hugging_face,
        lambda _: datasets.DatasetDict(train=hugging_face(), test=hugging_face().select([0])),
    ],
)
def test_arrays_frames_and_datasets_give_the_same_samples(make, tmp_path):
    samples = list(read_split(Data(make(tmp_path)), "train"))
    assert [sample.truth for sample in samples] == NAMES
    assert np.array_equal([to_pixels(sample.load(), 48) for sample in samples], ARRAY)


@pytest.mark.parametrize(
    ("shape", "count"), [((8, 9), 1), ((8, 9, 3), 1), ((5, 8, 9), 5), ((5, 8, 9, 4), 5)]
)
def test_an_array_is_one_image_or_a_stack(shape, count):
    images = [sample.load() for sample in read_inputs(Data(np.zeros(shape, np.uint8)))]
    assert [(isinstance(x, Image.Image), x.size) for x in images] == [(True, (9, 8))] * count


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.zeros((3, 8, 9)), "channels last"),
        (np.zeros((2, 3, 8, 9)), "is not an image"),
        (-np.ones((8, 9)), "not normalised"),
        (np.full((8, 9), np.nan), "not normalised"),
    ],
)
def test_an_array_that_could_be_misread_is_refused(learned, array, cause):
    assert cause in Ensemble.open(learned).predict(array)[0]["error"]


@pytest.mark.parametrize("value", [True, 1.0, 1.0001, 255.0, 255])
def test_white_is_white_in_any_usual_range(value):
    [sample] = read_inputs(Data(np.full((8, 8, 3), value)))
    assert sample.load().getextrema() == ((255, 255),) * 3


def test_a_tuple_of_two_images_is_not_taken_for_inputs_and_labels():
    assert [sample.load().size for sample in read_inputs(Data(tuple(ARRAY[:2])))] == [(48, 48)] * 2


def test_splits_are_not_taken_for_tasks(blank):
    with pytest.raises(ExpertGateError, match="DatasetDict has no name"):
        Ensemble.open(blank).learn(datasets.DatasetDict(train=hugging_face()))
