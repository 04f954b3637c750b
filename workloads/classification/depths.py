"""Chooses an expert's depth: how many of the backbone's last blocks it fine-tunes."""

from workloads.base import Plan, SavedExpert
from workloads.errors import ExpertGateError
from workloads.spelling import option

# Fractions of the backbone's blocks.
SHALLOW, MEDIUM, DEEP = 0.15, 0.45, 0.7
# The linear probe's error rates above which a shallow or a deep branch is worth training.
SHALLOW_MIN_ERROR, DEEP_MIN_ERROR = 0.03, 0.07


def depth_for(blocks: int, fraction: float) -> int:
    """Convert a fraction of the backbone to a number of blocks, at least 1."""
    return max(1, round(fraction * blocks))


def depth_of(expert: SavedExpert | None) -> int:
    """Return a saved expert's depth: 0 for a head alone, or for no expert."""
    return int(expert.details["depth"]) if expert else 0


def depths_to_try(plan: Plan, blocks: int, head_accuracy: float) -> list[int]:
    """List the depths worth training, in ascending order, given the linear probe's accuracy.

    A deep branch can gain much where a shallow one gains nothing, so the shallow one's result is no
    guide. Only the probe's error decides.
    """
    if plan.depth is not None:
        return [plan.depth] if plan.depth else []
    shallow, deep = depth_for(blocks, SHALLOW), max(depth_for(blocks, DEEP), depth_of(plan.parent))
    min_errors = {deep: DEEP_MIN_ERROR, shallow: SHALLOW_MIN_ERROR}
    if plan.force_parent:  # always train a branch, at least as deep as the parent's
        min_errors = {deep: DEEP_MIN_ERROR, max(shallow, depth_of(plan.parent)): -1}
    return sorted(depth for depth, error in min_errors.items() if 1 - head_accuracy > error)


def searched_depths(blocks: int) -> list[int]:
    """List the depths that a hyperparameter search chooses from."""
    return sorted({depth_for(blocks, fraction) for fraction in (SHALLOW, MEDIUM, DEEP, 1)})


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
