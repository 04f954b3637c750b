"""Counts which class each test sample was given, and derives each class's metrics."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from orchestrator.schemas import ClassMetrics


class Label(NamedTuple):
    """A class of one task."""

    task: str
    name: str


class ClassConfusion:
    """A sparse confusion matrix over the classes of all tasks."""

    def __init__(self) -> None:
        self.counts: Counter[tuple[Label, Label]] = Counter()
        """By (truth, answer)."""
        self._support: Counter[Label] = Counter()
        self._answered: Counter[Label] = Counter()

    def add(self, truth: Label, answer: Label) -> None:
        """Count one sample."""
        self.counts[truth, answer] += 1
        self._support[truth] += 1
        self._answered[answer] += 1

    def metrics(self, label: Label) -> ClassMetrics:
        """Return a class's metrics. A ratio of no samples is 0."""
        right, support = self.counts[label, label], self._support[label]
        answered = self._answered[label]
        return {
            "precision": right / max(1, answered),
            "recall": right / max(1, support),
            "f1": 2 * right / max(1, support + answered),
            "support": support,
        }

    def within(self, task: str, elsewhere: str) -> Mapping[str, Counter[str]]:
        """Return one task's [true class][answered class] counts. Other tasks share one column."""
        rows: dict[str, Counter[str]] = {}
        for (truth, answer), count in sorted(self.counts.items()):
            if truth.task == task:
                column = answer.name if answer.task == task else elsewhere
                rows.setdefault(truth.name, Counter())[column] += count
        return rows
