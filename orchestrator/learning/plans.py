"""Makes the plans for training an expert, and explains the one that was followed."""

import itertools
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace

from orchestrator.learning.options import LearnOptions
from workloads.base import Plan, SavedExpert, SavedFamily, SearchSpace, Trained
from workloads.settings import Transfer

LR_SCALES = (0.4, 1.0, 2.5)
DISTILLATION_WEIGHTS = (0.3, 1.0, 3.0)


def make_plans(
    parent: SavedExpert | None,
    method: Transfer,
    family: SavedFamily | None,
    space: SearchSpace,
    options: LearnOptions,
) -> list[Plan]:
    """Return the default plan, then any others that the `tune` option asks for."""
    default = Plan(
        parent=parent,
        transfer=method if options.transfer == "auto" else options.transfer,
        force_parent=options.parent is not None or options.transfer == "lwf",
        depth=options.depth,
        options=options.options,
        family=family,
    )
    return [default, *alternatives(default, space, options)]


def alternatives(default: Plan, space: SearchSpace, options: LearnOptions) -> list[Plan]:
    """Sample distinct plans to try beside the default. What the user has fixed is not varied."""
    starts = [] if default.force_parent else [replace(default, parent=None, transfer="finetune")]
    if space.inherited_depth is not None:
        child = replace(default, force_parent=True)
        if options.transfer != "lwf":
            starts.append(replace(child, transfer="finetune"))
        if options.transfer != "finetune":
            starts += [replace(child, transfer="lwf", distillation=w) for w in DISTILLATION_WEIGHTS]
    depths = space.depths if options.depth is None else [options.depth]
    others = [
        replace(start, depth=depth, lr_scale=lr_scale)
        for start, depth, lr_scale in itertools.product(starts, depths, LR_SCALES)
        if depth != 0 and (start.parent is None or (depth or 0) >= (space.inherited_depth or 0))
    ]
    return random.Random(0).sample(others, min(options.tune - 1, len(others)))


def explain(
    related: Mapping[str, float],
    parent: str | None,
    options: LearnOptions,
    threshold: float | None,
    plans: Sequence[Plan],
    plan: Plan,
    trained: Trained,
) -> str:
    """Write a task's `reason`: why it has this parent and method, then the workload's account."""
    searched = plan is not plans[0]
    why = "It is the first task"
    if parent is not None:
        role = "The parent asked for" if options.parent else "The most related task"
        why = f"{role} is {parent}, with relatedness {related[parent]:.2f}"
        if trained.inherited and options.transfer != "auto":
            why += "; the method is the one asked for"
        elif trained.inherited and not searched and threshold is not None:
            side = "above" if related[parent] > threshold else "not above"
            why += f", which is {side} the threshold of {threshold:g} for LwF"
    if searched:
        rate = f"{plan.lr_scale:g} times the usual learning rate"
        why += f". The best of {len(plans)} plans has {rate}"
        if plan.transfer == "lwf":
            why += f" and a distillation weight of {plan.distillation:g}"
    elif len(plans) > 1:
        why += f". The best of {len(plans)} plans is the default"
    return f"{why}. {trained.reason}"
