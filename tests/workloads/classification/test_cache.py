from hypothesis import assume, given
from hypothesis import strategies as st

from workloads.base import VALIDATION_ONLY
from workloads.classification.cache import assign_folds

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
    assert 0 in folds(images)


def test_the_users_validation_split_is_kept_apart():
    assigned = assign_folds([0, 0, 0], [b"a", b"b", b"c"], [False, False, True])
    assert [fold == VALIDATION_ONLY for fold in assigned] == [False, False, True]
