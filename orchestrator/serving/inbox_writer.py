"""Keeps unknown and doubtful inputs in the inbox, within its bounds, apart from any request."""

import logging
import math
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, NamedTuple, Self

from torch import Tensor

from orchestrator.discovery.inbox import Entry, Inbox, Item, Part, input_id
from orchestrator.gating.routes import Route
from orchestrator.inference.prediction import Prediction
from orchestrator.progress import Recorder
from orchestrator.schemas import RankedAnswer, Reason
from orchestrator.serving.settings import ServeSettings
from workloads.base import Workload
from workloads.errors import first_line

log = logging.getLogger("ray.serve")

MIN_NOVELTY = 0.9
MAX_CONFIDENCE = 0.5
MAX_INPUTS = 5000
"""For each namespace. All of them are grouped for one page."""
MAX_NAME = 200
MAX_WAITING = 256
"""The inputs of one namespace that wait to be written. Any more are dropped."""
MAX_WAITING_BYTES = 128 << 20
RELIST_SECONDS = 10
"""How long a replica may be unaware of what others have written and deleted."""

Outcome = Literal["kept", "duplicate", "full", "dropped", "failed"]


def is_novel(route: Route) -> bool:
    """Whether an input is unknown, or among the least familiar that are known."""
    return not route.known or round(route.novelty or 0, 4) >= MIN_NOVELTY


class Candidate(NamedTuple):
    """An input for the inbox. It holds nothing else of its batch."""

    name: str
    content: bytes
    reason: Reason
    prepared: Any = None
    """Only if the namespace has no tasks, so that the input has not been encoded."""
    features: Tensor | None = None
    answer: RankedAnswer | None = None

    @classmethod
    def of(
        cls, name: str, content: bytes, reason: Reason, prepared: Any, made: Prediction | None
    ) -> Self:
        """Take what the inbox keeps from a prediction."""
        if made is None:
            return cls(name, content, reason, prepared)
        return cls(
            name, content, reason, None, made.features.clone(), next(iter(made.top(1)), None)
        )


def reason_to_keep(made: Prediction | None) -> Reason | None:
    """Say why an input should be reviewed, if it should."""
    if made is None or not made.known:
        return "unknown"
    if is_novel(made.route):
        return "novel"
    return "unsure" if made.task_and_answer()["confidence"] < MAX_CONFIDENCE else None


class InboxWriter:
    """Writes on a thread of its own. When that falls behind or fails, inputs are only counted."""

    def __init__(
        self, inbox: Inbox, settings: ServeSettings, workload: Workload, recorder: Recorder
    ) -> None:
        self.inbox, self._workload, self._recorder = inbox, workload, recorder
        self._max_bytes, self._max_age = settings.inbox_mb << 20, timedelta(settings.inbox_days)
        self._thread = ThreadPoolExecutor(1, "inbox")
        self._waiting: Counter[str] = Counter()
        self._waiting_bytes = 0
        self._counting, self._writing = threading.Lock(), threading.Lock()
        self._listed: dict[str, tuple[float, dict[str, Item]]] = {}
        self._last_error = ""

    def offer(self, namespace: str, candidate: Candidate) -> None:
        """Queue an input, or drop it. This neither waits nor raises."""
        size = len(candidate.content)
        with self._counting:
            if self._waiting[namespace] >= MAX_WAITING or self._waiting_bytes > MAX_WAITING_BYTES:
                self._recorder.record("inbox_inputs", outcome="dropped")
                return
            self._waiting[namespace] += 1
            self._waiting_bytes += size
        self._thread.submit(self._write_quietly, namespace, candidate)

    def write(self, namespace: str, candidate: Candidate) -> Outcome:
        """Keep an input, in place of the oldest that nobody has reviewed if there is no room."""
        inbox, key = self.inbox.in_namespace(namespace), input_id(candidate.content)
        is_reported = candidate.reason == "reported"
        with self._writing:
            items = self._items(inbox, RELIST_SECONDS * (not is_reported))
            parts = items[key].parts if key in items else frozenset()
            if not is_reported and parts & {Part.ENTRY, Part.DISCARDED}:
                return "duplicate"
            files = {Part.CONTENT: candidate.content, Part.ENTRY: self._entry(candidate)}
            item = Item(frozenset(files), sum(map(len, files.values())), datetime.now(UTC))
            items.pop(key, None)
            if item.size > self._max_bytes or not self._make_room(inbox, items, item.size):
                return "full"
            inbox.delete(key, parts & {Part.DISCARDED})
            for part, content in files.items():
                inbox.write(key, part, content)
            items[key] = item
        return "kept"

    def enforce_bounds(self) -> None:
        """Delete what is too old or too much, in every namespace."""
        for inbox in map(self.inbox.in_namespace, self.inbox.namespaces()):
            with self._writing:
                self._make_room(inbox, self._items(inbox, 0), None)
                del self._listed[inbox.namespace]  # an idle namespace takes no memory

    def _write_quietly(self, namespace: str, candidate: Candidate) -> None:
        try:
            outcome = self.write(namespace, candidate)
        except Exception as error:  # whatever is wrong with the inbox, the server carries on
            outcome, cause = "failed", first_line(error)
            if cause != self._last_error:
                log.warning("An input could not be kept: %s", cause)
            self._last_error = cause
        self._recorder.record("inbox_inputs", outcome=outcome)
        with self._counting:
            self._waiting[namespace] -= 1
            self._waiting_bytes -= len(candidate.content)

    def _entry(self, candidate: Candidate) -> bytes:
        name, _, reason, prepared, features, answer = candidate
        if features is None:
            features = self._workload.encode([prepared]).features[0]
        encoded = features.half().numpy().tobytes()
        entry = Entry(name=name[:MAX_NAME], reason=reason, answer=answer, features=encoded)
        return entry.model_dump_json().encode()

    def _items(self, inbox: Inbox, max_seconds: float) -> dict[str, Item]:
        """Return a namespace's inputs, oldest first. A new listing deletes the expired ones."""
        when, items = self._listed.get(inbox.namespace, (-math.inf, {}))
        if time.monotonic() - when >= max_seconds:
            items, long_ago = inbox.items(), datetime.now(UTC) - self._max_age
            for key in [key for key, item in items.items() if item.written < long_ago]:
                inbox.delete(key, items.pop(key).parts)
            self._listed[inbox.namespace] = time.monotonic(), items
        return items

    def _make_room(self, inbox: Inbox, items: dict[str, Item], size: int | None) -> bool:
        """Evict until there is room for one more input of this size or, with None, for none."""
        sizes = [item.size for item in items.values() if item.size]  # a discarded input has none
        bytes_over = sum(sizes) + (size or 0) - self._max_bytes
        inputs_over = len(sizes) + (size is not None) - MAX_INPUTS
        evicted = []
        for key, item in items.items():
            if bytes_over <= 0 and inputs_over <= 0:
                break
            # It may have been given a decision since it was listed.
            if not item.is_reviewed and inbox.read(key, Part.DECISION) is None:
                evicted.append(key)
                bytes_over, inputs_over = bytes_over - item.size, inputs_over - 1
        has_room = bytes_over <= 0 and inputs_over <= 0
        for key in evicted if has_room or size is None else ():
            inbox.delete(key, items.pop(key).parts)
        return has_room
