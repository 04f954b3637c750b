"""Decides, on validation data, what form a new expert takes, and trains it."""

import hashlib

import torch

from workloads.base import VALIDATION_ONLY, Choices, Plan, SavedExpert, Trained, Trainer
from workloads.classification.backbone import Backbone
from workloads.classification.cache import TaskCache
from workloads.classification.expert import Classifier
from workloads.classification.head import Probe, Verdict, calibrate, fit_head, probe
from workloads.classification.tuning import RATE, Tuning
from workloads.errors import ExpertGateError
from workloads.rows import Rows

GOOD_ENOUGH = 0.9
"""A head that validates this well leaves too little for tuning to win."""
TUNED_SHARE = 0.7
"""Of the backbone's blocks."""
SEARCHED_SHARES = (0.15, 0.45, TUNED_SHARE, 1.0)


def train_expert(backbone: Backbone, cache: TaskCache, plan: Plan, trainer: Trainer) -> Trained:
    check_plan(plan, backbone)
    plain = probe(cache.head_features, cache)
    story = f"A head on the frozen backbone validates at {plain.verdict.accuracy:.1%}"
    if plan.depth == 0:
        return _head_only(backbone, cache, plain, f"{story}, and the depth is fixed at 0.")
    if plan.open and plain.verdict.accuracy >= GOOD_ENOUGH:
        return _head_only(backbone, cache, plain, f"{story}, which leaves little to tune.")

    parent, start, aside = _choose_start(backbone, cache, plan, plain)
    depth = plan.depth or max(round(TUNED_SHARE * len(backbone)), _depth(parent))
    blocks = Classifier.load(backbone, parent, depth).blocks if parent else backbone.top(depth)
    expert = Classifier(backbone, blocks, start.head, cache.classes)
    transfer = plan.transfer if parent else "finetune"
    teacher = Classifier.load(backbone, parent, depth) if parent and transfer == "lwf" else None
    tuning = Tuning(expert, cache, teacher, plan)
    fit = trainer.fit(tuning)
    tuned = tuning.verdict()

    story += f"{aside}. Tuning {depth} of {len(backbone)} blocks gives {tuned.accuracy:.1%}"
    if plan.open and tuned.accuracy <= plain.verdict.accuracy:
        return _head_only(backbone, cache, plain, f"{story}, so the head is kept.")
    calibrate(expert.head, tuned.temperature)
    saved = _save(expert, cache, tuned)
    return Trained(saved, bool(parent), transfer, f"{story}.", tuned.score, fit.losses)


def search_choices(backbone: Backbone, parent: SavedExpert | None) -> Choices:
    depths = sorted({max(1, round(share * len(backbone))) for share in SEARCHED_SHARES})
    return Choices(depths, [RATE * factor for factor in (0.4, 1, 2.5)], _depth(parent) or None)


def check_plan(plan: Plan, backbone: Backbone) -> None:
    if plan.depth is not None and plan.depth > len(backbone):
        raise ExpertGateError(
            f"The backbone has {len(backbone)} blocks. Give a --depth from 0 to {len(backbone)}."
        )
    if not (plan.insist and plan.parent):
        return
    inherited = _depth(plan.parent)
    if inherited == 0:
        raise ExpertGateError(
            "The parent is only a head, so it has no weights to pass on. "
            "Name a deeper one with --parent, or leave out --parent and --transfer."
        )
    if plan.depth is not None and plan.depth < inherited:
        raise ExpertGateError(
            f"A child is at least as deep as its parent. Give a --depth of {inherited} or more."
        )


def _choose_start(
    backbone: Backbone, cache: TaskCache, plan: Plan, plain: Probe
) -> tuple[SavedExpert | None, Probe, str]:
    """The parent if it is worth inheriting from, the head to start with, and a clause on why."""
    if plan.parent is None:
        return None, plain, ""
    if _depth(plan.parent) == 0:
        return None, plain, "; the related expert is only a head, with nothing to pass on"
    if plan.depth is not None and plan.depth < _depth(plan.parent):
        return None, plain, "; the related expert is deeper than the depth asked for"
    seeded = probe(_features(Classifier.load(backbone, plan.parent).for_inference(), cache), cache)
    aside = f", and one on the related expert's blocks at {seeded.verdict.accuracy:.1%}"
    if plan.insist or seeded.verdict.accuracy >= plain.verdict.accuracy:
        return plan.parent, seeded, aside
    return None, plain, f"{aside}, so the backbone is the better start"


@torch.no_grad()
def _features(expert: Classifier, cache: TaskCache) -> Rows:
    activations = cache.activations(expert.backbone, expert.depth)
    owner = hashlib.sha256(expert.head.weight.cpu().numpy().tobytes()).hexdigest()
    return cache.derived(f"features-{owner}", lambda rows: expert.features(activations[rows]))


def _head_only(backbone: Backbone, cache: TaskCache, plain: Probe, reason: str) -> Trained:
    """The choices are made, so the head may now learn from the held-out fold too."""
    head = fit_head(cache.head_features, cache, cache.folds != VALIDATION_ONLY, plain.penalty)
    calibrate(head, plain.verdict.temperature)
    expert = Classifier(backbone, backbone.top(0), head, cache.classes)
    return Trained(_save(expert, cache, plain.verdict), False, "head", reason, plain.verdict.score)


def _save(expert: Classifier, cache: TaskCache, verdict: Verdict) -> SavedExpert:
    return expert.save(samples=len(cache.labels), validation_accuracy=verdict.accuracy)


def _depth(expert: SavedExpert | None) -> int:
    return int(expert.details["depth"]) if expert else 0
