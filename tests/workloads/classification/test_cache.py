import random

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from orchestrator.store.store import Store
from orchestrator.store.tensors import load_workload
from tests.support import shapes
from workloads.base import VALIDATION_ONLY, Data
from workloads.batching import in_process
from workloads.classifier.folds import assign_folds, data_warnings, unvalidated_classes

IMAGES = st.lists(st.integers(0, 40), min_size=10)


def folds(images):
    return assign_folds(
        [n % 4 for n in images], [bytes([n]) for n in images], [False] * len(images)
    )


@given(IMAGES)
def test_copies_share_a_fold_order_is_irrelevant_and_every_class_is_trained(images):
    assume(len(set(images)) > 4)
    assigned = set(zip(images, folds(images), strict=True))
    assert len(assigned) == len(set(images))
    assert folds(images[::-1]) == folds(images)[::-1]
    assert {image % 4 for image, fold in assigned if fold > 0} == {image % 4 for image in images}
    for label in range(4):
        own = [fold for image, fold in assigned if image % 4 == label]
        assert (0 in own) == (len(own) > 1)


def test_the_users_validation_split_is_kept_apart():
    assigned = assign_folds([0, 0, 0], [b"a", b"b", b"c"], [False, False, True])
    assert [fold == VALIDATION_ONLY for fold in assigned] == [False, False, True]


def test_a_duplicate_in_the_users_validation_split_is_trained_on_and_reported():
    validation_only = [False, False, False, True, True]
    assigned = assign_folds([0, 0, 1, 0, 1], [b"a", b"b", b"c", b"d", b"c"], validation_only)
    assert assigned[3:] == [VALIDATION_ONLY, assigned[2]]
    [lacking] = unvalidated_classes("image", list("xxyxy"), assigned)
    [copies] = data_warnings("image", list("xxyxy"), list("abcdc"), assigned, validation_only)
    assert "repeats 1 of the training images" in copies
    assert "not measured: 'y'." in lacking


def test_augmentations_match_their_samples_though_the_data_reshuffles(blank, tmp_path):
    class Reshuffling(list):
        def __iter__(self):
            return iter(shuffler.sample(self[:], len(self)))

    shuffler = random.Random(0)
    already_grey = [(image.convert("L"), label) for image, label in shapes(8)]
    workload = load_workload(Store(blank))
    samples = workload.cache(
        Data(Reshuffling(already_grey)), tmp_path, lambda _: None, in_process(workload)
    )
    grey = samples.augmentations[0]
    nearest = torch.cdist(grey.features, samples.features[torch.arange(16)]).argmin(1)
    assert nearest.tolist() == grey.rows.tolist() == list(range(16))


@pytest.mark.parametrize(("images", "augmented"), [(20, 20), (30, 24), (60, 30), (200, 96)])
def test_half_of_the_samples_are_augmented_within_bounds(blank, tmp_path, images, augmented):
    workload = load_workload(Store(blank))
    data = Data(shapes(images // 2))
    samples = workload.cache(data, tmp_path, lambda _: None, in_process(workload))
    assert [len(each.features) for each in samples.augmentations] == [augmented] * 2


def test_an_image_in_two_classes_is_reported():
    [note] = data_warnings("image", list("xxyy"), list("abac"), [0] * 4, [False] * 4)
    assert "also in another class: 1, such as in 'x' and 'y'" in note
