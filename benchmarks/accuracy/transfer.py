"""The paper's relatedness experiment: what a parent, and LwF, are worth at equal steps."""

from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import get_args

import torch

from benchmarks.accuracy.lifelong import IMAGE_SIZE
from benchmarks.accuracy.streams import Pairs, image_tasks
from benchmarks.tables import Row, Tables
from orchestrator.gating.linear import LinearGates
from orchestrator.gating.routing import relatedness
from orchestrator.learning.loop import Loop
from orchestrator.progress import Progress, begin, silent
from workloads.base import Plan, SavedExpert, validation_mask
from workloads.batching import batched
from workloads.classification.cache import TaskCache
from workloads.classification.training import Training
from workloads.classification.workload import Classification
from workloads.settings import Transfer

DEPTH = 9
OTHER_FOLDS = (1, 2)
PARENTS = {
    "cars": [],
    "letters": ["digits", "cars"],
    "digits": ["letters", "cars"],
    "mnist": ["digits", "cars"],
    "signs": ["letters"],
    "early letters": [],
    "late letters": ["early letters"],
}


def transfer(data: Path, root: Path, progress: Progress) -> Tables:
    """The workload's own training, without Ray, so that each epoch's score can be watched."""
    stream = image_tasks(data, ["cars", "letters", "digits", "mnist", "signs"])
    # The halves of one task are as related as two tasks can be.
    letters = stream["letters"].classes
    stream["early letters"] = stream["letters"].only(letters[: len(letters) // 2])
    stream["late letters"] = stream["letters"].only(letters[len(letters) // 2 :])
    base = Classification.found({"image_size": IMAGE_SIZE})
    workload = Classification(base.settings, base.weights)

    def train(task: str, plan: Plan) -> tuple[SavedExpert, list[float], Row]:
        curve: list[float] = []
        loop = Loop(silent, curve.append)
        trained = workload.train(root / task, replace(plan, depth=DEPTH), loop)
        test = _accuracy(workload, trained.expert, stream[task].test)
        return trained.expert, curve, {"validation score": trained.score, "test": test}

    samples, alone = {}, {}
    for task in stream:
        begin(progress, f"{task} with no parent")
        (root / task).mkdir(parents=True)
        samples[task] = workload.cache(stream[task].train, root / task, lambda _: None)
        alone[task] = train(task, Plan())
    gates = {task: LinearGates.fit(samples[task], base.gates) for task in stream}

    def row(task: str, parent: str | None, method: Transfer) -> Row:
        closeness, (_, curve, scores) = None, alone[task]
        if parent:
            begin(progress, f"{task} from {parent} by {method}")
            features = samples[task].features[validation_mask(samples[task].folds).nonzero()[:, 0]]
            error = float(LinearGates([gates[parent][0]]).errors(features).mean())
            closeness = relatedness(gates[task][1], error)
            _, curve, scores = train(task, Plan(alone[parent][0], method, insist=True))
        run = {"task": task, "parent": parent, "relatedness": closeness, "method": method}
        return run | scores | _epochs_to_match(curve, alone[task][1])

    rows = []
    for task, parents in PARENTS.items():
        rows.append(row(task, None, "finetune"))
        rows += [row(task, parent, method) for parent in parents for method in get_args(Transfer)]
    return {"Transfer": rows}


def letters_first(data: Path, root: Path, progress: Progress) -> Tables:
    """Other folds than `transfer` holds out, and a parent that validation is free to decline."""
    stream = image_tasks(data, ["letters", "digits", "signs"])
    base = Classification.found({"image_size": IMAGE_SIZE})
    workload = Classification(base.settings, base.weights)
    for task in stream:
        (root / task).mkdir(parents=True)
        workload.cache(stream[task].train, root / task, lambda _: None)
    letters = workload.train(root / "letters", Plan(depth=DEPTH), Loop(progress)).expert

    rows = []
    for task, fold in product(["digits", "signs"], OTHER_FOLDS):
        cache = TaskCache(root / task)
        cache.validation, cache.training = cache.folds == fold, cache.folds != fold
        curves: list[list[float]] = []
        for parent in (None, letters):
            curves.append([])
            plan, loop = Plan(parent, depth=DEPTH), Loop(silent, curves[-1].append)
            trained = Training(workload.backbone, cache, plan, loop).run()
            chosen = "letters" if trained.inherited else "declined" if parent else None
            test = _accuracy(workload, trained.expert, stream[task].test)
            run: Row = {"task": task, "fold": fold, "parent": chosen}
            scores = {"validation score": trained.score, "test": test}
            rows.append(run | scores | _epochs_to_match(curves[-1], curves[0]))
            begin(progress, str(rows[-1]))
    return {"Letters first": rows}


def _epochs_to_match(curve: list[float], without_parent: list[float]) -> Row:
    bar = round(max(without_parent), 4)
    reached = (n + 1 for n, score in enumerate(curve) if round(score, 4) >= bar)
    return {"epochs to match no parent": next(reached, "never")}


def _accuracy(workload: Classification, saved: SavedExpert, pairs: Pairs) -> float:
    expert, right = workload.expert(saved), 0
    for batch in batched(pairs):
        encoding = workload.encode([workload.prepare(image) for image, _ in batch])
        answers = expert.answer(encoding, torch.arange(len(batch)))
        right += sum(a["label"] == label for a, (_, label) in zip(answers, batch, strict=True))
    return right / len(pairs)
