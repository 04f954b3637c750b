"""Tasks with few images, and classes that were never learned."""

import shutil
from pathlib import Path
from statistics import fmean

from benchmarks.accuracy.in_process import evaluate, learn
from benchmarks.accuracy.streams import TaskData, image_tasks
from benchmarks.tables import Row, Tables, with_mean
from orchestrator import Ensemble
from orchestrator.progress import Progress, begin

SHOTS = 5
SMALL_CLASSES, SMALL_IMAGES = 3, 12
SIBLING_CLASSES, SIBLING_IMAGES = 10, 35
LEFT_OUT_CLASSES = 5
"""Of each task, one at a time."""


def few_shot(data: Path, root: Path, progress: Progress) -> Tables:
    """Accuracy given the task, after the first ten letters and in an empty store."""
    tasks = image_tasks(data, ["letters", "digits", "signs"])
    letters = tasks.pop("letters")
    learn(root / "parent", {"early letters": letters.only(letters.classes[:10])}, progress)
    tasks = {"late letters": letters.only(letters.classes[10:])} | tasks

    def accuracy(name: str, task: TaskData, has_parent: bool) -> float:
        if has_parent:
            shutil.copytree(root / "parent", root / "store")
        learn(root / "store", {name: task}, progress)
        metrics = evaluate(root / "store", {name: task})
        shutil.rmtree(root / "store")
        return metrics["oracle_accuracy"]

    rows: list[Row] = [
        {"task": name}
        | {
            f"{amount}, {start}": accuracy(name, own, start == "after letters")
            for amount, own in {f"{SHOTS} a class": task.few(SHOTS), "all images": task}.items()
            for start in ("after letters", "no parent")
        }
        for name, task in tasks.items()
    ]
    return {"Few-shot": with_mean(rows)}


def siblings(data: Path, root: Path, progress: Progress) -> Tables:
    """A small task and a large one from one source, in both orders, beside one task of both."""
    rows: list[Row] = []
    for name, whole in image_tasks(data, ["birds", "flowers", "signs", "cars"]).items():
        classes = whole.shuffled_classes()
        small = whole.only(classes[:SMALL_CLASSES]).few(SMALL_IMAGES)
        large = whole.only(classes[SMALL_CLASSES:][:SIBLING_CLASSES]).few(SIBLING_IMAGES)
        streams = {
            "small first": {"small": small, "large": large},
            "large first": {"large": large, "small": small},
            "one task": {"both": TaskData(small.train + large.train, [])},
        }
        row: Row = {"task": name}
        for title, stream in streams.items():
            learn(store := root / name / title, stream, progress)
            for part, own in {"small": small, "large": large}.items():
                tested = {part if part in stream else "both": own}
                row[f"{part}: {title}"] = evaluate(store, tested)["accuracy"]
        rows.append(row)
    return {"A small task beside a sibling": with_mean(rows)}


def left_out_classes(data: Path, root: Path, progress: Progress) -> Tables:
    """The share of a class's test images that are unknown to a task that was learned without it.

    Only the gate decides that, so the experts are of depth 0.
    """
    tasks = {name: task for name, task in image_tasks(data).items() if len(task.classes) > 2}
    rows: list[Row] = []
    advance = begin(progress, "leaving classes out", len(tasks))
    for name, task in tasks.items():
        caught: list[bool] = []
        rejected: list[bool] = []
        for left_out in task.shuffled_classes()[:LEFT_OUT_CLASSES]:
            rest = task.only([other for other in task.classes if other != left_out])
            learn(root, {"task": rest}, depth=0, replace=True)
            records = Ensemble.open(root).predict(task.test)
            for record, (_, label) in zip(records, task.test, strict=True):
                (caught if label == left_out else rejected).append(not record["known"])
        rows.append({"task": name, "caught": fmean(caught), "rejected": fmean(rejected)})
        advance(1)
    return {"A class left out": with_mean(rows)}
