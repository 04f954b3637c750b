"""Tasks that are extended or corrected, beside the same tasks learned at once from clean data."""

import random
import shutil
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median

from benchmarks.accuracy.in_process import evaluate, learn
from benchmarks.accuracy.streams import TaskData, cifar, image_tasks, pacs
from benchmarks.tables import Row, Tables, with_mean
from orchestrator.progress import Progress
from orchestrator.schemas import Metrics, TaskRecord

TASK = "task"
WRONG_SHARE = 0.1
ADDED, SIZES, REPEATS = 50, (500, 5000), 3


def growth(data: Path, root: Path, progress: Progress, names: Sequence[str] | None) -> Tables:
    """Run every measurement, or those that are named, such as "birds" or "styles"."""
    tasks = {name: task for name, task in image_tasks(data).items() if len(task.classes) > 2}
    bench = _Bench(root, progress)

    def wanted(name: str) -> bool:
        return not names or name in names

    tables: Tables = {}
    if rows := [bench.halves(name, task) for name, task in tasks.items() if wanted(name)]:
        tables["Growth: half, then the rest"] = with_mean(rows)
    if wanted("class-by-class"):
        tables["Growth: one class at a time"] = [bench.class_by_class("birds", tasks["birds"])]
    if wanted("styles"):
        tables["Growth: styles"] = bench.styles(pacs(data))
    if wanted("corrections"):
        noisy = ("flowers", "groceries", "scenes")
        tables["Growth: corrections"] = [bench.corrections(name, tasks[name]) for name in noisy]
    if wanted("cost"):
        tables["Growth: cost"] = [bench.cost(cifar(data), size) for size in SIZES]
    return tables


class _Bench:
    def __init__(self, root: Path, progress: Progress) -> None:
        self._store, self._progress = root / "store", progress
        self._at_once: dict[str, float] = {}

    def halves(self, name: str, task: TaskData) -> Row:
        classes = task.shuffled_classes()
        by_class = self._grown(task, [task.only(classes[::2]), task.only(classes[1::2])])
        by_sample = self._grown(task, [task.slice(0, 0.5), task.slice(0.5, 1)])
        return {
            "task": name,
            "at once": self._accuracy_at_once(name, task),
            "by classes": by_class["accuracy"],
            "by samples": by_sample["accuracy"],
            "rejected, by classes": by_class["rejected"],
            "rejected, by samples": by_sample["rejected"],
        }

    def class_by_class(self, name: str, task: TaskData) -> Row:
        classes = task.shuffled_classes()
        grown = self._grown(task, [task.only(classes[:2]), *(task.only([c]) for c in classes[2:])])
        figures = {"grown": grown["accuracy"], "rejected": grown["rejected"]}
        return {"task": name, "at once": self._accuracy_at_once(name, task)} | figures

    def styles(self, styles: dict[str, TaskData]) -> list[Row]:
        rows: list[Row] = []
        for name, style in styles.items():
            self._learn(style, extend=bool(rows))
            each = {other: self._measure(own) for other, own in styles.items()}
            accuracies = {other: own["accuracy"] for other, own in each.items()}
            rejected = {f"rejected, {other}": own["rejected"] for other, own in each.items()}
            mean = sum(accuracies.values()) / len(accuracies)
            rows.append({"after": name} | accuracies | {"mean": mean} | rejected)
        return rows

    def corrections(self, name: str, task: TaskData) -> Row:
        """Correct every wrong label, from those images alone."""
        rng, noisy = random.Random(0), list(task.train)
        wrong = rng.sample(range(len(noisy)), round(WRONG_SHARE * len(noisy)))
        for row in wrong:
            image, label = noisy[row]
            noisy[row] = image, rng.choice([other for other in task.classes if other != label])
        suspects = self._learn(TaskData(noisy, []))["suspects"]
        flagged = {int(each["input"].rpartition("#")[2]) for each in suspects}
        before = self._measure(task)
        self._learn(TaskData([task.train[row] for row in wrong], []), extend=True)
        after = self._measure(task)
        return {
            "task": name,
            "flagged": len(flagged.intersection(wrong)) / len(wrong),
            "flagged wrongly": len(flagged.difference(wrong)),
            "noisy": before["accuracy"],
            "corrected": after["accuracy"],
            "rejected": after["rejected"],
            "clean": self._accuracy_at_once(name, task),
        }

    def cost(self, whole: TaskData, size: int) -> Row:
        """Time an extension of a task of ten classes. Each is ten of CIFAR's, to have 5,000."""
        group = {name: str(index % 10) for index, name in enumerate(whole.classes)}
        pairs = [(image, group[label]) for image, label in whole.train]
        random.Random(0).shuffle(pairs)
        self._learn(TaskData(pairs[:size], []), depth=0)
        seconds = []
        for repeat in range(REPEATS):
            start = time.perf_counter()
            self._learn(TaskData(pairs[::-1][ADDED * repeat :][:ADDED], []), extend=True)
            seconds.append(time.perf_counter() - start)
        return {"learned": size, "added": ADDED, "seconds": median(seconds)}

    def _accuracy_at_once(self, name: str, task: TaskData) -> float:
        if name not in self._at_once:
            self._at_once[name] = self._grown(task, [task])["accuracy"]
        return self._at_once[name]

    def _grown(self, whole: TaskData, parts: Iterable[TaskData]) -> Metrics:
        for index, part in enumerate(parts):
            self._learn(part, extend=index > 0)
        return self._measure(whole)

    def _learn(self, task: TaskData, extend: bool = False, depth: int | None = None) -> TaskRecord:
        if not extend:
            shutil.rmtree(self._store, ignore_errors=True)
        [record] = learn(self._store, {TASK: task}, self._progress, extend=extend, depth=depth)
        return record

    def _measure(self, task: TaskData) -> Metrics:
        return evaluate(self._store, {TASK: task})
