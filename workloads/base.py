"""The contract between the orchestrator and a workload.

The orchestrator sees an input only as a vector of gate features, and an expert only as named
tensors and a JSON description. Everything else belongs to the workload.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol, TypeAlias, TypeVar

from workloads.settings import GateSettings, Transfer

if TYPE_CHECKING:
    from torch import Tensor, nn

    from workloads.rows import Rows

T = TypeVar("T")

Json: TypeAlias = dict[str, Any]
Weights: TypeAlias = "dict[str, Tensor]"
Advance: TypeAlias = Callable[[int], None]
"""Told how many more samples are done."""

FOLDS = 5
VALIDATION_ONLY = -1
"""The fold of samples that the user set aside for validation. Nothing is fitted to them."""


@dataclass(frozen=True)
class Foundation:
    """What every task in a store shares, fixed when the store is created."""

    settings: Json
    weights: Weights
    gates: GateSettings


@dataclass(frozen=True)
class Data:
    """One thing that a user gave, and how to read it."""

    source: Any
    """A local path, bytes from an HTTP body, or any object from Python."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """For a table: the column that plays each role, where the user has said."""
    skip_unreadable: bool = False
    """Whether to learn without the samples that cannot be read."""
    exclude: Sequence[str] = ()
    """Folders and files to leave out, each by its name or by its path inside the data."""
    as_class: Sequence[str] = ()
    """Folders to take as classes, although they look like something else."""
    images: Path | None = None
    """For a table: the folder that holds the images that it names."""


@dataclass(frozen=True)
class Sample:
    """One input, not yet read."""

    name: str
    load: Callable[[], Any]
    """Gives what `Workload.prepare` takes, or raises ExpertGateError.

    On another node, a path arrives as the file's bytes.
    """
    truth: Any = None

    @classmethod
    def failing(cls, name: str, error: Exception) -> Sample:
        def load() -> NoReturn:
            raise error

        return cls(name, load)


Mapper: TypeAlias = Callable[
    [Callable[[Any, Sequence[Sample]], Any], Iterable[Sequence[Sample]]], Iterator[Any]
]
"""Gives `work(workload, batch)` for each batch in order, perhaps from other nodes."""


@dataclass(frozen=True)
class Survey:
    """What a task's training data holds."""

    samples: int
    classes: frozenset[str] = frozenset()
    """If it has any. An expert's details list its own under the same name."""
    skipped: Sequence[str] = ()
    """Each sample that is left out, with the cause."""
    notes: Sequence[str] = ()
    """What else in the data is not used, in whole sentences for the user."""
    fingerprint: str | None = None
    """A digest of the samples. Without one, the files at the data's path are hashed."""


@dataclass(frozen=True)
class Encoding:
    """A batch after the work that all tasks share."""

    features: Tensor
    """[batch, width] in float32 on the CPU: the gates' view, in the form that their kind needs."""
    state: Any
    """Whatever the experts resume from."""


@dataclass(frozen=True)
class Form:
    """Some of a task's samples, changed in a way that should not change their task."""

    rows: Tensor
    """[few] indices of the samples."""
    features: Tensor
    """[few, width], after the change."""


@dataclass(frozen=True)
class GateData:
    """What a new task's gate is fitted to."""

    features: Rows
    """[samples, width], as in Encoding."""
    groups: Tensor
    """[samples] integers. The gate keeps one mean per group; all zero if there are no labels."""
    folds: Tensor
    """[samples] integers from 0, or VALIDATION_ONLY. Folds are held out in turn."""
    forms: Sequence[Form] = ()
    """As many for every task."""
    notes: Sequence[str] = ()
    """Whatever is amiss in the data, in whole sentences for the user."""
    resolution: float | Tensor = 0
    """For a Gaussian gate: the least change that means anything, in each feature or in all."""


def validation_mask(folds: Tensor) -> Tensor:
    """The user's validation samples if there are any, else fold 0."""
    return folds == folds.min()


@dataclass(frozen=True)
class SavedExpert:
    """An expert as the store keeps it."""

    weights: Weights
    details: Json
    """Shown by `tasks`, and handed back when the expert is loaded."""


@dataclass(frozen=True)
class Plan:
    """The orchestrator's instructions for training one expert."""

    parent: SavedExpert | None = None
    transfer: Transfer = "finetune"
    insist: bool = False
    """The user named the parent or the method, so validation does not overrule them."""
    depth: int | None = None
    """How much of the shared model the expert owns; None leaves it to the workload."""
    pace: float = 1.0
    """A factor on the workload's own learning rate."""
    distillation: float = 1.0
    """The weight of LwF's term."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The workload's own, as the user gave them."""

    @property
    def open(self) -> bool:
        """Whether the form of the expert is left wholly to validation."""
        return self.depth is None and not self.insist


@dataclass(frozen=True)
class Choices:
    """What a search may put in a plan."""

    depths: Sequence[int | None]
    inherited_depth: int | None
    """The least depth of a child; None if there is no parent, or it has nothing to pass on."""


@dataclass(frozen=True)
class Trained:
    """A new expert, and how it came about."""

    expert: SavedExpert
    inherited: bool
    """Whether it started from the parent's weights."""
    transfer: str
    """The method used: the plan's, "finetune", "head" if nothing shared was tuned, or "scratch"."""
    reason: str
    """Why it has this form, in whole sentences."""
    score: float
    """On validation data, as `Lesson.validate` gives it."""
    losses: dict[str, float] = field(default_factory=dict)
    """Each loss term's mean over the last epoch."""


class Lesson(Protocol):
    """One run of gradient descent."""

    @property
    def title(self) -> str:
        """Unlike that of any other lesson for the same expert."""

    @property
    def objective(self) -> nn.Module:
        """Maps a batch to named loss terms, which are summed."""

    @property
    def epochs(self) -> int: ...

    @property
    def patience(self) -> int:
        """Give up after this many epochs with no new best score, counting the one at the start."""

    @property
    def steps_per_epoch(self) -> int: ...

    def parameter_groups(self) -> list[dict[str, Any]]:
        """For AdamW, each with its peak `lr`."""

    def batches(self, epoch: int, rank: int, workers: int) -> Iterator[Any]:
        """This worker's part of each step's batch. The parts are equal in size."""

    def validate(self) -> float:
        """A score on held-out data; higher is better."""


@dataclass(frozen=True)
class Fit:
    """The best epoch of a lesson."""

    score: float
    losses: dict[str, float]


class Trainer(Protocol):
    """Runs lessons for a workload, which trains alike in each Ray Train worker."""

    def agree(self, choice: T) -> T:
        """The first worker's. Others may round differently, and must not go another way."""

    def fit(self, lesson: Lesson) -> Fit:
        """Leaves the lesson's objective with the weights of its best epoch."""


class Expert(Protocol):
    def answer(self, encoding: Encoding, rows: Tensor) -> list[Json]:
        """One answer for each of these rows of the batch.

        Three keys have a meaning here, and none is needed. `confidence`, from 0 to 1, is the
        chance that the answer is right if the task is. It helps to decide between close gates, and
        users see it as `label_confidence`. `pictures` maps plain names to PNG files in base64.
        `error` says why this expert cannot answer for the input.
        """


@dataclass(frozen=True)
class Outcome:
    """What became of one test sample."""

    truth: Any
    answer: Json
    """From the expert that the gates chose."""
    oracle: Json
    """From the expert of the sample's own task."""
    right_task: bool
    known: bool


class Figure(NamedTuple):
    """A picture for the report."""

    caption: str
    content: bytes
    media_type: str = "image/png"


@dataclass(frozen=True)
class Demo:
    """Generated data that shows a workload off."""

    settings: Json
    tasks: dict[str, Path]
    """In the order to learn them."""
    example: Path
    """One input, as a file."""


class Workload(Protocol):
    """A kind of expert, with its data. Registered under the entry point `expertgate.workloads`."""

    answer_key: str
    """The key of an answer that is null when the input is unknown."""
    window: int
    """Inputs to encode at once, given plenty. Each expert then gets its share in one call."""
    draws: bool = True
    """Whether any of its answers can have `pictures`."""
    layout_options: tuple[str, ...] = ()
    """Those of Data's `exclude`, `as_class` and `images` that it heeds. The others are refused."""

    def __init__(self, settings: Json, weights: Weights) -> None:
        """Take up what `found` made. Nothing may download here."""

    @classmethod
    def found(cls, options: Mapping[str, Any]) -> Foundation:
        """Turn the user's options into the fixed part of a new store."""

    @staticmethod
    def demo(folder: Path) -> Demo:
        """Write a few small tasks into an empty folder."""

    @staticmethod
    def survey(data: Data, advance: Advance) -> Survey:
        """Read a task's training data through, or say why it is unfit."""

    def cache(self, data: Data, folder: Path, advance: Advance, mapper: Mapper) -> GateData:
        """Put all that `train` needs into an empty folder."""

    def check(self, plan: Plan) -> None:
        """Refuse a plan that cannot be followed."""

    def train(self, folder: Path, plan: Plan, trainer: Trainer) -> Trained:
        """Make an expert from what `cache` wrote."""

    def choices(self, parent: SavedExpert | None) -> Choices: ...

    @staticmethod
    def inputs(data: Data) -> Iterator[Sample]:
        """The inputs in one thing that a user gave to `predict`."""

    def tests(self, data: Data, details: Json) -> Iterator[Sample]:
        """The test samples of the task that has these details."""

    def prepare(self, loaded: Any) -> Any:
        """Make one input ready to batch, or raise ExpertGateError. Thread-safe."""

    def decoded_size(self, content: bytes) -> int:
        """About how many bytes `prepare` unpacks this upload to. It must be quick, and not raise.

        The server decodes large uploads apart from small ones, and few at a time.
        """
        return 8 * len(content)

    def encode(self, prepared: Sequence[Any]) -> Encoding: ...

    def picture(self, prepared: Any) -> bytes | None:
        """A small PNG of one input, for the report."""
        return None

    @staticmethod
    def illustrate(load: Callable[[], SavedExpert], examples: Sequence[Outcome]) -> list[Figure]:
        """What an expert has learned, for the report. There are examples only with test data."""
        return []

    def expert(self, saved: SavedExpert) -> Expert: ...

    def measure(self, outcome: Outcome) -> dict[str, float]:
        """Figures of one sample."""

    def summarise(self, figures: Mapping[str, Sequence[float]]) -> dict[str, float]:
        """A task's metrics, from each figure's values over its samples."""
        return {name: fmean(values) for name, values in figures.items()}
