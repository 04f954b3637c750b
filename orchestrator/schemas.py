"""The records that the Python API returns, the commands print, and OpenAPI describes.

Each is a plain dictionary. A workload may add keys of its own to a prediction, a task or metrics.
"""

from typing import Any, Literal, NotRequired, TypedDict

from pydantic import ConfigDict, with_config

from workloads.errors import ErrorCode

_described = with_config(ConfigDict(extra="allow", use_attribute_docstrings=True))

Action = Literal[
    "learn", "replace", "extend", "rename", "drop", "remove", "rollback", "pin", "unpin", "gc"
]

Shift = Literal["new_class", "new_style", "new_task"]
"""How a group of inputs differs from the nearest task's data."""
Reason = Literal["unknown", "novel", "unsure", "reported"]
"""Why an input is in the inbox."""


@_described
class RankedAnswer(TypedDict):
    """One of the likeliest answers for an input."""

    task: str
    label: str
    confidence: float
    """The probability that both task and label are right."""


@_described
class PredictionRecord(TypedDict, total=False):
    """The result for one input. It has either `known`, or `error` and `code`."""

    input: str
    """The input's path or file name, or 'body' for an HTTP body."""
    text: str
    """For a text: as much of it as was read."""
    truncated: bool
    """For a text: whether it was cut to the store's `max_tokens`."""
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
    novelty: float | None
    """The share of the nearest task's own inputs that look more familiar than this one."""
    top: list[RankedAnswer]
    """With `top_k`: the answer, then the likeliest others."""
    pictures: dict[str, str]
    """PNG files in base64, by name. An image has its `heat_map` if `pictures` is asked for."""
    nearest: dict[str, Any] | None
    """For an unknown input: the task and the answer that it would have got."""
    error: str
    """Why the input could not be answered."""
    code: ErrorCode
    """A stable name for the kind of error."""
    version: int
    """Over HTTP: the version of the store that answered."""


class Suspect(TypedDict):
    """A training sample whose label looks wrong."""

    input: str
    label: str
    suggested: str
    """The class that it looks like."""


class ExtensionRecord(TypedDict):
    """What `extend` changed."""

    added: int
    """The number of new samples."""
    corrected: int
    """The number of samples that moved to another class."""
    already_learned: int
    new_classes: list[str]
    emptied_classes: list[str]
    """Classes that are gone, since corrections moved all of their samples."""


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
    suspects: NotRequired[list[Suspect]]
    """From `learn` only: the samples whose labels look wrong, worst first."""
    extension: NotRequired[ExtensionRecord]
    """From `learn` only: what `extend` changed."""
    unchanged: NotRequired[bool]
    """From `learn` only: the task was skipped, as the store already had it from the same data."""


class ClassMetrics(TypedDict):
    """One class's test results. An answer is right if its task and its label are."""

    precision: float
    recall: float
    f1: float
    support: int
    """The number of its test samples."""


@_described
class TaskMetrics(TypedDict):
    """One task's test results, as shares of its test samples."""

    samples: int
    """The number of test samples."""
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
    label_accuracy: NotRequired[float]
    """Right in label, whichever task gave it."""
    classes: NotRequired[dict[str, ClassMetrics]]
    """For one task: the results of each of its classes."""


class ClassComparison(TypedDict):
    """One class's recall in two versions."""

    before: float
    after: float
    drop: float
    support: int


class TaskComparison(TypedDict):
    """One task in two versions."""

    before: TaskMetrics
    """Its results in the other version, on the samples of the classes that it had there."""
    after: TaskMetrics
    drop: NotRequired[float]
    """How far its accuracy on those samples has fallen. A gain is negative."""
    classes: NotRequired[dict[str, ClassComparison]]


class Comparison(TypedDict):
    """The results of the version in use, against those of another."""

    version: int
    """The other version."""
    tasks: dict[str, TaskComparison]
    """Those that both versions have."""
    failed: list[str]
    """The tasks whose drop is over `max_drop`."""


class Metrics(TaskMetrics):
    """The mean over tasks of each metric, the total of `samples`, and each task's own."""

    tasks: dict[str, TaskMetrics]
    against: NotRequired[Comparison]


class HistoryRecord(TypedDict):
    """The change that made one version of a store."""

    version: int
    time: str
    action: Action
    tasks: list[str]
    summary: str
    """What an extension, a rename or a drop changed, in words."""
    to: int | None
    """The version that a rollback restored, or at which a pin holds the servers."""
    lost: bool
    """Whether `gc` has deleted files that the version needs."""


class NamespaceRecord(TypedDict):
    """One namespace."""

    name: str
    tasks: int
    version: int
    pinned: int | None
    keys: int
    """The number of its keys that are not revoked."""


class KeyRecord(TypedDict):
    """One API key, without the key itself."""

    id: str
    namespace: str
    time: str
    revoked: bool


class NewKey(TypedDict):
    """An API key that has just been made. The store keeps only its hash."""

    id: str
    key: str


@_described
class GroupRecord(TypedDict):
    """Inputs that are like each other, and unlike the data of any task."""

    group: str
    """From `discover`, its folder's name. Over HTTP, the id of its most typical input."""
    inputs: list[str]
    """Their names or, over HTTP, their ids. The most typical come first."""
    nearest: str | None
    """The task that most of them are routed to."""
    nearest_label: str | None
    """The label that this task most often gives them."""
    kind: Shift
    """Whether they look like a new class of that task, a new style of it, or something new."""


@_described
class InboxRecord(TypedDict):
    """One input in the inbox."""

    id: str
    name: str
    time: str
    """When it was kept, or last reviewed."""
    reason: Reason
    suggested: RankedAnswer | None
    """The answer that it got, or would have got if it had been known."""
    task: str | None
    """The task that a reviewer has given it."""
    label: str | None
    """The class that a reviewer has given it."""


@_described
class InboxListing(TypedDict):
    """One namespace's inbox."""

    inputs: list[InboxRecord]
    groups: list[GroupRecord]
    """An input is in at most one."""
