"""Trains an expert as the paper does: every weight of a copy of the network."""

import hashlib

import torch

from workloads.base import Plan, SavedExpert, Trained, Trainer
from workloads.classification.backbone import ImageBackbone
from workloads.classification.copies import CopiedBranch
from workloads.classifier.cache import TaskCache
from workloads.classifier.candidates import Candidate, FrozenHead
from workloads.classifier.depths import depth_of
from workloads.classifier.head import calibrated_head, scale, validate_head
from workloads.classifier.tuning import Examples, Schedule, Teacher, Tuning, tuning_title
from workloads.rows import Rows

EPOCHS = 8
RELATIVE_LR = 0.0023
"""The learning rate for tuning all blocks, relative to the scale of the backbone's weights."""
HEAD_RATE_FACTOR = 3


def copy_schedule(backbone: ImageBackbone, depth: int, lr_scale: float) -> Schedule:
    """Return the schedule for a tuned copy of this depth, which keeps its best epoch.

    The rate is proportional to the backbone's weights: Adam's step size ignores their scale, which
    differs up to 16-fold between networks. It is higher when fewer blocks are tuned.
    """
    lr = lr_scale * RELATIVE_LR * backbone.weight_scale() * len(backbone) / depth
    return Schedule(EPOCHS, lr, HEAD_RATE_FACTOR * lr, patience=EPOCHS)


def train_copy(backbone: ImageBackbone, cache: TaskCache, plan: Plan, trainer: Trainer) -> Trained:
    """Tune all blocks, or the plan's depth, from the parent or from the pretrained network."""
    frozen, depth = FrozenHead(backbone, cache), len(backbone) if plan.depth is None else plan.depth
    if depth == 0:
        return frozen.finish(Candidate(frozen.result), [])

    parent, features = None, pretrained_features(backbone, cache)
    if plan.parent and 0 < depth_of(plan.parent) <= depth:
        inherited = _parent_features(backbone, cache, plan.parent)
        is_better = validate_head(inherited, cache).score >= validate_head(features, cache).score
        if trainer.broadcast(plan.force_parent or is_better):
            parent, features = plan.parent, inherited
    blocks = CopiedBranch.load(backbone, parent, depth).blocks if parent else backbone.top(depth)
    branch, teacher = CopiedBranch(backbone, blocks, calibrated_head(features, cache)), None
    if parent and plan.transfer == "lwf":
        teacher = Teacher(
            CopiedBranch.load(backbone, parent, depth).for_inference(), plan.distillation
        )

    schedule = copy_schedule(backbone, depth, plan.lr_scale)
    tuning = Tuning(
        tuning_title(teacher, depth), branch, cache, Examples.of(cache), schedule, teacher
    )
    losses, result = tuning.run(trainer).losses, tuning.evaluate()
    scale(branch.head, 1 / result.temperature)
    tuned = Candidate(
        result,
        transfer="lwf" if teacher else "finetune",
        depth=depth,
        branch=branch.cpu().state_dict(prefix="branch."),
        logit_weights=(0, 1),
        inherited=parent is not None,
        losses=losses,
    )
    origin = "the parent" if parent else "the backbone"
    account = f"With {depth} of {len(backbone)} blocks tuned from {origin}, it scores {result}"
    return frozen.finish(tuned, [account, "The paper preset uses the tuned network alone"])


def pretrained_features(backbone: ImageBackbone, cache: TaskCache) -> Rows:
    """Return what the head of a copy reads, before any tuning."""
    return cache.derived(
        "branch-features", lambda pixels: backbone.branch_features(backbone.lower(pixels, 0)[-1])
    )


@torch.no_grad()
def _parent_features(backbone: ImageBackbone, cache: TaskCache, parent: SavedExpert) -> Rows:
    branch = CopiedBranch.load(backbone, parent).for_inference()
    digest = hashlib.sha256(parent.weights["branch.head.weight"].numpy().tobytes()).hexdigest()
    return cache.derived(
        f"features-{digest}", lambda pixels: branch.features(backbone.lower(pixels, branch.depth))
    )
