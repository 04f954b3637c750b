"""The records that the Python API returns, the commands print, and OpenAPI describes.

Each is a plain dictionary. A workload may add keys of its own to a prediction, a task or metrics.
"""

from typing import Any, Literal, NotRequired

from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from workloads.errors import ErrorCode

_described = with_config(ConfigDict(extra="allow", use_attribute_docstrings=True))


@_described
class PredictionRecord(TypedDict, total=False):
    """The result for one input. It has either `known`, or `error` and `code`."""

    input: str
    """The input's path or file name, or 'body' for an HTTP body."""
    known: bool
    """Whether the input is like the data of one of the competing tasks."""
    task: str | None
    """The task that answered. Null if the input is unknown."""
    label: str | None
    """A classifier's answer. Null if the input is unknown."""
    confidence: float
    """The calibrated probability that both task and label are right."""
    label_confidence: float
    """The probability that the label is right if the task is."""
    gate: dict[str, float]
    """The probabilities of the five likeliest tasks."""
    nearest: dict[str, Any] | None
    """For an unknown input: the task and the answer that it would have got."""
    error: str
    """Why the input could not be answered."""
    code: ErrorCode
    """A stable name for the kind of error."""
    version: int
    """Over HTTP: the version of the store that answered."""


@_described
class TaskRecord(TypedDict):
    """One learned task."""

    name: str
    related: str | None
    """The most related of the tasks that were learned before it."""
    relatedness: float | None
    """Its relatedness to that task: 1 if the old gate fits its data as well as its own does."""
    takes_from: dict[str, float]
    """Older tasks whose inputs it is likely to take, with the estimated share."""
    parent: str | None
    """The task whose expert's weights it was initialised from."""
    transfer: str
    """How the expert was trained: 'lwf', 'finetune', 'head' or 'scratch'."""
    reason: str
    """Why that parent and that method were chosen."""
    notes: list[str]
    """Warnings about its data."""
    losses: dict[str, float]
    """Each loss term's mean over the epoch that was kept."""
    family: int | None
    """The number of its family: the look-alike tasks that share an adapter to tell them apart."""
    samples: NotRequired[int]
    """The number of samples that it learned from."""
    fingerprint: NotRequired[str | None]
    """A digest of its data."""
    classes: NotRequired[list[str]]
    """A classifier's class names."""
    depth: NotRequired[int]
    """The number of the backbone's last blocks that a classifier adapts."""
    validation_accuracy: NotRequired[float]
    """A classifier's balanced accuracy on held-out samples, given the task."""
    validation_interval: NotRequired[list[float]]
    """The 95% Wilson interval of that accuracy."""
    validation_samples: NotRequired[int]
    """The number of held-out samples."""
    skipped: NotRequired[list[str]]
    """From `learn` only: the unreadable samples that were left out."""
    unchanged: NotRequired[bool]
    """From `learn` only: the task was skipped, as the store already had it from the same data."""


@_described
class TaskMetrics(TypedDict):
    """One task's test results, as shares of its test samples."""

    routing_accuracy: float
    """Routed to the right task."""
    rejected: float
    """Called unknown."""
    accuracy: NotRequired[float]
    """Right in task and label, taking the nearest answer for an unknown input."""
    answered_accuracy: NotRequired[float]
    """Right in task and label, counting an unknown input as wrong."""
    oracle_accuracy: NotRequired[float]
    """Right in label when the task is given."""


class Metrics(TaskMetrics):
    """The mean over tasks of each metric, and each task's own."""

    tasks: dict[str, TaskMetrics]


class HistoryRecord(TypedDict):
    """The change that made one version of a store."""

    version: int
    time: str
    action: Literal["learn", "replace", "remove", "rollback", "gc"]
    tasks: list[str]
    to: int | None
    """The version that a rollback restored."""
    lost: bool
    """Whether `gc` has deleted files that the version needs."""
