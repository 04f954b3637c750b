"""What `learn` says that an old task will lose, beside what it really loses on test data."""

import random
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks.accuracy.in_process import learn
from benchmarks.accuracy.probes import calibration_error
from benchmarks.accuracy.streams import IMAGE_SIZE, TaskData, cifar, image_tasks
from benchmarks.tables import Row, Tables
from orchestrator import Ensemble
from orchestrator.learning.confirmation import HARMFUL_SHARE
from orchestrator.progress import Progress, begin
from orchestrator.schemas import PredictionRecord
from orchestrator.store.store import Store

HIGH_CONFIDENCE = 0.9


class Pair(NamedTuple):
    kind: str
    source: str
    one: TaskData
    other: TaskData


class Measured(NamedTuple):
    row: Row
    answers: list[tuple[PredictionRecord, bool]]
    """For each of the old task's test images: its record, and whether task and label are right."""


def forgetting(data: Path, root: Path, progress: Progress) -> Tables:
    """Each pair is learned in both orders, with experts of depth 0."""
    blank = Path(Ensemble.create(root / "blank", image_size=IMAGE_SIZE).path)
    pairs = list(_pairs(data))
    measured: list[Measured] = []
    advance = begin(progress, "learning pairs of tasks", len(pairs))
    for pair in pairs:
        store = Store(shutil.copytree(blank, root / "pair"))
        measured += _both_orders(store, pair)
        shutil.rmtree(store.root)
        advance(1)
    kinds = defaultdict(list)
    for each in measured:
        kinds[str(each.row["kind"])].append(each)
    return {
        "Forgetting: each pair": [each.row for each in measured],
        "Forgetting: by kind": [_summary(*kind) for kind in (kinds | {"all": measured}).items()],
    }


def _pairs(data: Path) -> Iterator[Pair]:
    tasks = image_tasks(data)
    for name in ("birds", "cars", "flowers", "groceries", "mnist", "signs"):
        whole = tasks[name]
        yield Pair("twins", name, whole.slice(0, 0.5), whole.slice(0.5, 1))
    for name in ("aircraft", "letters"):
        whole = tasks[name]
        yield Pair("uneven twins", name, whole.slice(0, 0.25), whole.slice(0.25, 1))
    for name in ("birds", "cars", "flowers", "signs"):
        small = _classes(tasks[name], 0, 3)
        small = small.slice(0, 3 * 12 / len(small.train))
        yield Pair("small beside large", name, small, _classes(tasks[name], 3, 13))
    for name in ("birds", "cars", "letters"):
        yield Pair("siblings", name, _classes(tasks[name], 0, 10), _classes(tasks[name], 10, 20))
    first, second, *_ = cifar(data).split(10).values()
    yield Pair("siblings", "cifar100", first, second)
    for name in ("aircraft", "flowers"):
        one, other = _classes(tasks[name], 0, 9), _classes(tasks[name], 6, 15)
        yield Pair("some classes shared", name, one.slice(0, 0.5), other.slice(0.5, 1))
    cars = tasks["cars"]
    yield Pair("some images shared", "cars", _classes(cars, 0, 10), _classes(cars, 0, 12))
    for names in [("scenes", "landscapes"), ("aircraft", "airliners"), ("digits", "letters")]:
        yield Pair("related domains", " and ".join(names), *(tasks[name] for name in names))


def _classes(task: TaskData, start: int, stop: int) -> TaskData:
    return task.only(random.Random(0).sample(task.classes, len(task.classes))[start:stop])


def _both_orders(store: Store, pair: Pair) -> Iterator[Measured]:
    tasks = {"one": pair.one, "other": pair.other}
    learn(store.root, {"one": pair.one}, depth=0)
    for old, new in [("one", "other"), ("other", "one")]:
        [task] = learn(store.root, {new: tasks[new]}, depth=0, replace=True)
        estimate = task["takes_from"].get(old, 0.0)
        records = Ensemble.open(store.root).predict(tasks[old].test, reject=False)
        right = [
            (record["task"], record["label"]) == (old, label)
            for record, (_, label) in zip(records, tasks[old].test, strict=True)
        ]
        row: Row = {
            "kind": pair.kind,
            "source": pair.source,
            "old samples": len(tasks[old].train),
            "new samples": len(tasks[new].train),
            "estimate": estimate,
            "real": fmean(record["task"] == new for record in records),
        }
        yield Measured(row, list(zip(records, right, strict=True)))


def _summary(kind: str, measured: Sequence[Measured]) -> Row:
    shares = [(float(each.row["estimate"]), float(each.row["real"])) for each in measured]
    answers = [answer for each in measured for answer in each.answers]
    wrong = [record for record, right in answers if not right]
    row: Row = {
        "kind": kind,
        "pairs": len(shares),
        "real loss": fmean(real for _, real in shares),
        "mean error": fmean(abs(estimate - real) for estimate, real in shares),
        "missed": sum(estimate < HARMFUL_SHARE <= real for estimate, real in shares),
        "false alarms": sum(real < HARMFUL_SHARE <= estimate for estimate, real in shares),
    }
    for key in ("confidence", "label_confidence"):
        row[f"{key} ECE"] = calibration_error([(record[key], right) for record, right in answers])
    return row | {"wrong above 0.9": fmean(r["confidence"] > HIGH_CONFIDENCE for r in wrong)}
