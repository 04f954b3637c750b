"""How well `discover` finds new tasks in a stream, and what its groups are worth as labels."""

import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from benchmarks.accuracy.in_process import evaluate, learn
from benchmarks.accuracy.streams import Pairs, Stream, TaskData, image_tasks, pacs
from benchmarks.tables import Row, Tables, with_mean
from orchestrator import Ensemble
from orchestrator.progress import Progress
from orchestrator.schemas import GroupRecord, Shift

CHOICES, NEW_TASKS = 3, 4
MIN_PURITY = 0.9
FLOWER_GROUPS = 40
WITH_NEW_CLASSES, NEW_CLASSES = ("flowers", "groceries", "mnist", "scenes", "signs"), 2


def discovery(data: Path, root: Path, progress: Progress) -> Tables:
    """Groups rest on the gates alone, so the tasks that make up a store are only heads."""
    tasks = image_tasks(data)
    learn(root / "all", tasks, progress, depth=0)
    ensemble = Ensemble.open(root / "all", progress=progress)
    whole, found, familiar = ensemble.version, [], []
    for choice in range(CHOICES):
        new = random.Random(choice).sample(sorted(tasks), NEW_TASKS)
        for name in new:
            ensemble.remove(name)
        stream = [(image, name) for name, task in tasks.items() for image, _ in task.test]
        groups = _Groups(ensemble, stream)
        found += [{"task": name} | groups.score([name], "new_task") for name in new]
        grouped = groups.score(sorted(tasks.keys() - set(new)), "new_task")["grouped"]
        familiar.append(
            {"choice": choice, "groups": len(groups.found), "familiar grouped": grouped}
        )
        ensemble.rollback(whole)
    ensemble.remove("flowers")
    return {
        "Discovery: new tasks": with_mean(found),
        "Discovery: streams": familiar,
        "Discovery: new classes": with_mean(
            [_new_classes(root / name, name, tasks[name], progress) for name in WITH_NEW_CLASSES]
        ),
        "Discovery: new styles": with_mean(_new_styles(root / "styles", pacs(data), progress)),
        "Discovery: labels from groups": [_labelled(root, ensemble, tasks["flowers"], progress)],
    }


class _Groups:
    """The groups of a stream of (image, source) pairs."""

    def __init__(self, ensemble: Ensemble, stream: Pairs, count: int | None = None) -> None:
        self.stream = stream
        self.found = ensemble.discover([image for image, _ in stream], groups=count)

    def members(self, group: GroupRecord) -> Pairs:
        return [self.stream[int(name.removeprefix("#"))] for name in group["inputs"]]

    def score(self, sources: Sequence[str], kind: Shift) -> Row:
        """The shares of these sources' images in any group, and in groups that are theirs."""
        grouped = pure = right = 0
        for group in self.found:
            own = sum(source in sources for _, source in self.members(group))
            grouped += own
            pure += own * (own >= MIN_PURITY * len(group["inputs"]))
            right += own * (group["kind"] == kind)
        total = sum(source in sources for _, source in self.stream)
        shares = {"grouped": grouped / total, "in pure groups": pure / total}
        return shares | {"right kind": right / max(1, grouped)}


def _new_classes(store: Path, name: str, task: TaskData, progress: Progress) -> Row:
    classes = task.shuffled_classes()
    learn(store, {name: task.only(classes[NEW_CLASSES:])}, progress, depth=0)
    groups = _Groups(Ensemble.open(store), task.test)
    return {"task": name} | groups.score(classes[:NEW_CLASSES], "new_class")


def _new_styles(store: Path, styles: Stream, progress: Progress) -> list[Row]:
    first, *others = styles
    learn(store, {first: styles[first]}, progress, depth=0)
    stream = [(image, name) for name, style in styles.items() for image, _ in style.test]
    groups = _Groups(Ensemble.open(store), stream)
    return [{"task": name} | groups.score([name], "new_style") for name in others]


def _labelled(root: Path, ensemble: Ensemble, task: TaskData, progress: Progress) -> Row:
    """Give each group the label of its majority, and learn a task from that with the defaults."""
    groups, labelled, right = _Groups(ensemble, task.train, FLOWER_GROUPS), [], []
    for members in map(groups.members, groups.found):
        [(majority, _)] = Counter(label for _, label in members).most_common(1)
        labelled += [(image, majority) for image, _ in members]
        right += [label == majority for _, label in members]
    row: Row = {"groups": len(groups.found), "images": len(labelled), "right labels": fmean(right)}
    for name, train in {"from groups": labelled, "from full labels": task.train}.items():
        learn(root / name, {"task": TaskData(train, [])}, progress)
        row[name] = evaluate(root / name, {"task": task})["accuracy"]
    return row
