"""Prometheus metrics. A scrape may reach any replica, so all of them report to one actor."""

from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from cachetools import TTLCache
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    disable_created_metrics,
    generate_latest,
)

from orchestrator.progress import Recorder
from orchestrator.serving.unknown_rates import RECENT_INPUTS, UnknownRates

REPLICA_TIMEOUT_SECONDS = 15
"""A replica that has not reported for this long is dropped from the gauges."""

_Seconds = partial(Histogram, buckets=(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60))
_Sizes = partial(Histogram, buckets=(1, 2, 4, 8, 16, 32))

CUMULATIVE: dict[str, tuple[Any, str, list[str]]] = {
    "requests": (Counter, "HTTP requests, except health checks.", ["route", "status"]),
    "request_seconds": (_Seconds, "From a request's arrival at a replica to its reply.", ["route"]),
    "inputs": (Counter, "Inputs that were known, unknown or unreadable.", ["outcome"]),
    "routes": (Counter, "Inputs that each of the default namespace's experts answered.", ["task"]),
    "inbox_inputs": (Counter, "Inputs that were offered to the inbox.", ["outcome"]),
    "batch_size": (_Sizes, "Inputs in a pass through the backbone.", []),
    "stage_seconds": (Counter, "Time in decode, backbone, gates and experts.", ["stage"]),
    "expert_cache_hits": (Counter, "Experts that a batch found in memory.", []),
    "expert_cache_misses": (Counter, "Experts that a batch had to wait for.", []),
    "expert_load_seconds": (_Seconds, "Loads of an expert from the store.", []),
}
GAUGES = {
    "version": "The version of the store that a replica serves.",
    "stale": "1 if the store has a later version that the replica cannot serve.",
    "damaged_files": "Files of the version that a replica serves which it has found damaged.",
    "expert_cache_bytes": "The size of the experts that a replica holds.",
}


class Event(NamedTuple):
    """One value of one metric."""

    metric: str
    amount: float
    labels: dict[str, str]


class MetricsBuffer(Recorder):
    """Buffers a replica's events until it next reports. Thread-safe."""

    def __init__(self) -> None:
        self._events: deque[Event] = deque(maxlen=100_000)

    def record(self, metric: str, amount: float = 1, **labels: str) -> None:
        """Buffer one value of a metric."""
        self._events.append(Event(metric, amount, labels))

    def drain(self) -> list[Event]:
        """Remove and return the buffered events. Call it from one thread at a time."""
        return [self._events.popleft() for _ in range(len(self._events))]


class MetricsActor:
    """Aggregates the metrics of all replicas, past and present."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        ours: dict[str, Any] = {"namespace": "expertgate", "registry": self._registry}
        self._totals = {
            name: kind(name, *rest, **ours) for name, (kind, *rest) in CUMULATIVE.items()
        }
        self._gauges = {
            name: Gauge(name, text, ["replica"], **ours) for name, text in GAUGES.items()
        }
        self._states: TTLCache[str, Mapping[str, int]] = TTLCache(10_000, REPLICA_TIMEOUT_SECONDS)
        self._versions: dict[str, int] | None = None
        self._rates = UnknownRates()
        self._unknown: deque[bool] = deque(maxlen=RECENT_INPUTS)
        text = f"The share of the last {RECENT_INPUTS} readable inputs that were unknown."
        Gauge("unknown_ratio", text, **ours).set_function(
            lambda: sum(self._unknown) / max(1, len(self._unknown))
        )

    def update(
        self,
        replica: str,
        state: Mapping[str, int],
        versions: Mapping[str, int],
        events: Iterable[Event],
    ) -> None:
        """Take a replica's gauges and versions, and its events since it last reported."""
        self._states[replica], self._versions = state, dict(versions)
        for name, amount, labels in events:
            if name == "inputs":
                self._rates.add(**labels)
                labels = {"outcome": labels["outcome"]}
                if labels["outcome"] != "unreadable":
                    self._unknown.append(labels["outcome"] == "unknown")
            metric = self._totals[name].labels(**labels) if labels else self._totals[name]
            (metric.inc if isinstance(metric, Counter) else metric.observe)(amount)

    def versions(self) -> dict[str, int] | None:
        """Return each namespace's version, in the replica that reported last."""
        return self._versions

    def render(self, namespace: str | None = None) -> bytes:
        """Return one namespace's metrics, or all, in Prometheus's text format."""
        if namespace is not None:
            return self._rates.render(namespace)
        for name, gauge in self._gauges.items():
            gauge.clear()
            for replica, state in self._states.items():
                gauge.labels(replica).set(state[name])
        return generate_latest(self._registry) + self._rates.render()
