"""The paper's relatedness experiment: what a parent, and LwF, are worth at equal steps."""

from dataclasses import replace
from pathlib import Path
from typing import get_args

import torch

from benchmarks.accuracy.streams import IMAGE_SIZE, Pairs, image_tasks
from benchmarks.tables import Row, Tables
from orchestrator.gating.kinds import gate_kind
from orchestrator.learning.learner import relatedness
from orchestrator.learning.trainer import TrainingLoop
from orchestrator.progress import Progress, begin, silent
from workloads.base import Data, Plan, SavedExpert, validation_mask
from workloads.batching import batched, in_process
from workloads.classification.workload import Classification
from workloads.settings import Transfer

DEPTH = 12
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
        loop = TrainingLoop(silent, curve.append)
        trained = workload.train(root / task, replace(plan, depth=DEPTH), loop)
        test = _accuracy(workload, trained.expert, stream[task].test)
        return trained.expert, curve, {"validation score": trained.score, "test": test}

    samples, alone = {}, {}
    for task in stream:
        begin(progress, f"{task} with no parent")
        (root / task).mkdir(parents=True)
        samples[task] = workload.cache(
            Data(stream[task].train), root / task, lambda _: None, in_process(workload)
        )
        alone[task] = train(task, Plan())
    kind = gate_kind(base.gates)
    gates = {task: kind.fit(samples[task]) for task in stream}

    def row(task: str, parent: str | None, method: Transfer) -> Row:
        closeness, (_, curve, scores) = None, alone[task]
        bar = round(max(curve), 4)
        if parent:
            begin(progress, f"{task} from {parent} by {method}")
            features = samples[task].features[validation_mask(samples[task].folds).nonzero()[:, 0]]
            error = float(kind.score(gates[parent].weights, features).mean())
            closeness = relatedness(gates[task].validation_error, error)
            _, curve, scores = train(task, Plan(alone[parent][0], method, force_parent=True))
        reached = (n + 1 for n, score in enumerate(curve) if round(score, 4) >= bar)
        run = {"task": task, "parent": parent, "relatedness": closeness, "method": method}
        return run | scores | {"epochs to match no parent": next(reached, "never")}

    rows = []
    for task, parents in PARENTS.items():
        rows.append(row(task, None, "finetune"))
        rows += [row(task, parent, method) for parent in parents for method in get_args(Transfer)]
    return {"Transfer": rows}


def _accuracy(workload: Classification, saved: SavedExpert, pairs: Pairs) -> float:
    expert, right = workload.expert(saved), 0
    for batch in batched(pairs):
        encoding = workload.encode([workload.prepare(image) for image, _ in batch])
        answers = expert.answer(encoding, torch.arange(len(batch)))
        right += sum(a["label"] == label for a, (_, label) in zip(answers, batch, strict=True))
    return right / len(pairs)
