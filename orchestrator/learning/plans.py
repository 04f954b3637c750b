"""The plans that `learn --tune` tries, and the account of the one that was followed."""

import itertools
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace

from orchestrator.learning.options import LearnOptions
from workloads.base import Choices, Plan, Trained

PACES = (0.4, 1.0, 2.5)
DISTILLATION_WEIGHTS = (0.3, 1.0, 3.0)


def alternatives(default: Plan, choices: Choices, options: LearnOptions) -> list[Plan]:
    """Plans to try beside the default, without repeats. What the user fixed is not varied."""
    starts = [] if default.insist else [replace(default, parent=None, transfer="finetune")]
    if choices.inherited_depth is not None:
        child = replace(default, insist=True)
        if options.transfer != "lwf":
            starts.append(replace(child, transfer="finetune"))
        if options.transfer != "finetune":
            starts += [replace(child, transfer="lwf", distillation=w) for w in DISTILLATION_WEIGHTS]
    depths = choices.depths if options.depth is None else [options.depth]
    others = [
        replace(start, depth=depth, pace=pace)
        for start, depth, pace in itertools.product(starts, depths, PACES)
        if depth != 0 and (start.parent is None or (depth or 0) >= (choices.inherited_depth or 0))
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
        why += f". The best of {len(plans)} plans has {plan.pace:g} times the usual rate"
        why += (
            f" and a distillation weight of {plan.distillation:g}" if plan.transfer == "lwf" else ""
        )
    elif len(plans) > 1:
        why += f". The best of {len(plans)} plans is the default"
    return f"{why}. {trained.reason}"
