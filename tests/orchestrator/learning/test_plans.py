from orchestrator.learning.options import LearnOptions
from orchestrator.learning.plans import alternatives
from workloads.base import Plan, SavedExpert, SearchSpace

PARENT = SavedExpert({}, {})
CHOICES = SearchSpace(depths=[2, 6], inherited_depth=4)


def plans(default, choices=CHOICES, **options):
    return alternatives(default, choices, LearnOptions(**{"tune": 100} | options))


def test_a_search_covers_depth_rate_method_and_weight_without_repeats():
    found = plans(Plan(PARENT))
    assert len(found) == len(set(map(repr, found))) == 18
    assert {plan.depth for plan in found if plan.parent is None} == {2, 6}
    assert {plan.depth for plan in found if plan.parent} == {6}
    assert {plan.distillation for plan in found if plan.transfer == "lwf"} == {0.3, 1, 3}
    assert [len(plans(Plan(PARENT), tune=count)) for count in (1, 5)] == [0, 4]


def test_what_the_user_fixed_is_not_varied():
    found = plans(Plan(PARENT, force_parent=True), transfer="finetune", depth=5)
    assert [(plan.depth, plan.transfer) for plan in found] == [(5, "finetune")] * 3
    assert all(plan.parent for plan in found)


def test_a_parent_with_nothing_to_pass_on_is_not_tried():
    found = plans(Plan(PARENT, "lwf"), SearchSpace([2], inherited_depth=None))
    assert [(plan.parent, plan.transfer) for plan in found] == [(None, "finetune")] * 3
