"""An expert's depth: how many of the backbone's last blocks it adapts."""

from workloads.base import Plan, SavedExpert
from workloads.errors import ExpertGateError
from workloads.spelling import option

SEARCHED_FRACTIONS = (0.15, 0.45, 0.7, 1.0)


def default_depth(blocks: int) -> int:
    """Return all blocks but the first, which only embeds the input."""
    return max(1, blocks - 1)


def depth_of(expert: SavedExpert | None) -> int:
    """Return a saved expert's depth: 0 for a head alone, or for no expert."""
    return int(expert.details["depth"]) if expert else 0


def searched_depths(blocks: int) -> list[int]:
    """List the depths that a hyperparameter search chooses from."""
    return sorted({max(1, round(fraction * blocks)) for fraction in SEARCHED_FRACTIONS})


def check_depth(plan: Plan, blocks: int) -> None:
    """Refuse a depth that the backbone or the requested parent rules out."""
    if plan.depth is not None and plan.depth > blocks:
        raise ExpertGateError(
            f"The backbone has {blocks} blocks. Give a {option('depth')} from 0 to {blocks}.",
            "invalid_option",
        )
    if not (plan.force_parent and plan.parent):
        return
    inherited = depth_of(plan.parent)
    if inherited == 0:
        raise ExpertGateError(
            "The parent is only a head, so it has no weights to pass on. "
            f"Name a deeper one with {option('parent')}, "
            f"or leave out {option('parent')} and {option('transfer')}.",
            "invalid_option",
        )
    if plan.depth is not None and plan.depth < inherited:
        raise ExpertGateError(
            "A child is at least as deep as its parent. "
            f"Give a {option('depth')} of {inherited} or more.",
            "invalid_option",
        )
