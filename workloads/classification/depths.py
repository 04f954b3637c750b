"""How many of the backbone's blocks an expert may own."""

from workloads.base import Plan, SavedExpert
from workloads.errors import ExpertGateError

# Shares of the backbone's blocks.
FEW, SOME, MANY = 0.15, 0.45, 0.7
# Errors of a head on the frozen backbone, above which it pays to tune so many.
ERROR_FOR_FEW, ERROR_FOR_MANY = 0.03, 0.07


def share_of(blocks: int, share: float) -> int:
    return max(1, round(share * blocks))


def depth_of(expert: SavedExpert | None) -> int:
    return int(expert.details["depth"]) if expert else 0


def depths_to_try(plan: Plan, blocks: int, head_accuracy: float) -> list[int]:
    """Many blocks can gain much where a few gain nothing, so only the head's error decides."""
    if plan.depth is not None:
        return [plan.depth] if plan.depth else []
    few, many = share_of(blocks, FEW), max(share_of(blocks, MANY), depth_of(plan.parent))
    needs = {many: ERROR_FOR_MANY, few: ERROR_FOR_FEW}
    if plan.insist:  # there must be a branch, and one that the parent's fits in
        needs = {many: ERROR_FOR_MANY, max(few, depth_of(plan.parent)): -1}
    return sorted(depth for depth, error in needs.items() if 1 - head_accuracy > error)


def searched_depths(blocks: int) -> list[int]:
    return sorted({share_of(blocks, share) for share in (FEW, SOME, MANY, 1)})


def check_depth(plan: Plan, blocks: int) -> None:
    if plan.depth is not None and plan.depth > blocks:
        raise ExpertGateError(
            f"The backbone has {blocks} blocks. Give a --depth from 0 to {blocks}."
        )
    if not (plan.insist and plan.parent):
        return
    inherited = depth_of(plan.parent)
    if inherited == 0:
        raise ExpertGateError(
            "The parent is only a head, so it has no weights to pass on. "
            "Name a deeper one with --parent, or leave out --parent and --transfer."
        )
    if plan.depth is not None and plan.depth < inherited:
        raise ExpertGateError(
            f"A child is at least as deep as its parent. Give a --depth of {inherited} or more."
        )
