"""The metrics that say where a new task or class is due: by namespace, and by nearest task."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

RECENT_INPUTS = 1000
MAX_NAMESPACES = 1000
"""Beyond this many, the namespace that has been idle longest loses its series."""
MAX_TASKS = 10
"""For each namespace: those that are nearest to the most unknown inputs."""


@dataclass
class _Traffic:
    totals: Counter[str] = field(default_factory=Counter)
    recent: deque[tuple[str, bool]] = field(default_factory=lambda: deque(maxlen=RECENT_INPUTS))
    """Each input's nearest task, and whether it was unknown."""


class UnknownRates:
    """Counts each namespace's inputs, in a bounded number of series."""

    def __init__(self) -> None:
        self._traffic: dict[str, _Traffic] = {}

    def add(self, namespace: str, outcome: str, nearest: str | None = None) -> None:
        """Count one input. An unreadable one has no nearest task."""
        own = self._traffic[namespace] = self._traffic.pop(namespace, _Traffic())
        if len(self._traffic) > MAX_NAMESPACES:
            del self._traffic[next(iter(self._traffic))]
        own.totals[outcome] += 1
        if nearest is not None:
            own.recent.append((nearest, outcome == "unknown"))

    def render(self, namespace: str | None = None) -> bytes:
        """Return one namespace's series, or all, in Prometheus's text format."""
        shown = {name: own for name, own in self._traffic.items() if namespace in (None, name)}
        return generate_latest(_Series(shown))


@dataclass
class _Series(Collector):
    traffic: Mapping[str, _Traffic]

    def collect(self) -> Iterator[Metric]:
        recent = f"the namespace's last {RECENT_INPUTS} readable inputs"
        totals = CounterMetricFamily(
            "expertgate_namespace_inputs",
            "Inputs that were known, unknown or unreadable.",
            labels=["namespace", "outcome"],
        )
        ratios = GaugeMetricFamily(
            "expertgate_namespace_unknown_ratio",
            f"The share of {recent} that were unknown.",
            labels=["namespace"],
        )
        task_counts = GaugeMetricFamily(
            "expertgate_nearest_unknown_inputs",
            f"Of {recent}, the unknown ones that were nearest to the task.",
            labels=["namespace", "task"],
        )
        task_ratios = GaugeMetricFamily(
            "expertgate_nearest_unknown_ratio",
            f"Of {recent} that were nearest to the task, the share that were unknown.",
            labels=["namespace", "task"],
        )
        for name, own in self.traffic.items():
            for outcome, total in own.totals.items():
                totals.add_metric([name, outcome], total)
            nearest = Counter(task for task, _ in own.recent)
            unknown = Counter(task for task, is_unknown in own.recent if is_unknown)
            ratios.add_metric([name], unknown.total() / max(1, nearest.total()))
            tasks = sorted(filter(None, nearest), key=lambda task: (-unknown[task], task))
            for task in tasks[:MAX_TASKS]:
                task_counts.add_metric([name, task], unknown[task])
                task_ratios.add_metric([name, task], unknown[task] / nearest[task])
        yield from (totals, ratios, task_counts, task_ratios)
