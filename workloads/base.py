"""The contract between the orchestrator and a workload.

The orchestrator sees an input only as a vector of gate features, and an expert only as named
tensors with a JSON description. Everything else belongs to the workload. Start at `Workload`, at
the end of this file; the records above it are its arguments and results.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol, runtime_checkable

from workloads.errors import ExpertGateError
from workloads.settings import GateSettings, Transfer

if TYPE_CHECKING:
    from torch import Tensor, nn

    from workloads.class_statistics import ClassStatistics
    from workloads.rows import Rows


type Json = dict[str, Any]
type Weights = dict[str, Tensor]
type Advance = Callable[[int], None]
"""A progress callback. Call it with the number of samples done since the last call."""

FOLDS = 5
"""The number of cross-validation folds."""
MAX_TOP_K = 20
"""The most answers that a user can ask for, for one input."""
VALIDATION_ONLY = -1
"""The fold of samples in the user's own validation split. Nothing is fitted to them."""
DROPPED = -1
"""The new index of a class that is no longer there."""


# Reading data


@dataclass(frozen=True)
class Data:
    """A source of data that a user gave, with their options for reading it."""

    source: Any
    """A local path, the bytes of an HTTP upload, or any Python object."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """For a table: the column for each role that the user named, such as {"label": "species"}."""
    skip_unreadable: bool = False
    """Whether to learn without the samples that cannot be read."""
    exclude: Sequence[str] = ()
    """Folders and files to leave out, each by its name or by its path inside the data."""
    as_class: Sequence[str] = ()
    """Folders to take as classes, although they look like something else."""
    images: Path | None = None
    """For a table: the folder that holds the images that it names."""
    known_classes: Sequence[str] = ()
    """If it extends a task: that task's classes. It may then be as little as one sample."""


@dataclass(frozen=True)
class Sample:
    """One input, which is read only when `load` is called."""

    name: str
    load: Callable[[], Any]
    """Returns the argument for `Workload.prepare`, or raises ExpertGateError.

    If the sample has been sent to another node, a path is replaced by the file's bytes.
    """
    truth: Any = None
    """The ground truth, such as a label. It comes back as `Outcome.truth`."""

    @classmethod
    def failing(cls, name: str, error: Exception) -> Sample:
        """Make a sample that raises when it is loaded, so that it fails alone and in its turn."""

        def load() -> NoReturn:
            raise error

        return cls(name, load)


class LabelledSample(NamedTuple):
    """A training sample as a task remembers it."""

    fingerprint: int
    """From `workloads.fingerprint.sample_fingerprint`."""
    label: str


@dataclass(frozen=True)
class Survey:
    """A summary of a task's training data, made by reading it through before any training."""

    samples: int
    classes: frozenset[str] = frozenset()
    """The class names, if any. The expert's `details` should list them under "classes" too."""
    skipped: Sequence[str] = ()
    """A line for each unreadable sample that is left out, with the cause."""
    notes: Sequence[str] = ()
    """Warnings for the user about other parts of the data that are not used."""
    fingerprint: str | None = None
    """A digest of the samples. Without one, the files at the data's path are hashed."""
    labelled: Mapping[LabelledSample, str] = field(default_factory=dict)
    """The name of each distinct training sample. Only a workload with `extensions` needs them."""


type Mapper = Callable[
    [Callable[[Any, Sequence[Sample]], Any], Iterable[Sequence[Sample]]], Iterator[Any]
]
"""`mapper(work, batches)` yields `work(workload, batch)` in order, perhaps run on other nodes."""


# Fitting a gate


@dataclass(frozen=True)
class Augmentation:
    """The features of some samples after a change that should not alter their task."""

    rows: Tensor
    """[few] indices into `GateData.features`."""
    features: Tensor
    """[few, width], after the change."""


@dataclass(frozen=True)
class GateData:
    """The training data of a new task's gate."""

    features: Rows
    """[samples, width]: the same features as `Encoding.features`."""
    groups: Tensor
    """[samples] class indices. A linear gate keeps a mean for each. All zero without classes."""
    folds: Tensor
    """[samples] cross-validation folds, from 0, or VALIDATION_ONLY."""
    augmentations: Sequence[Augmentation] = ()
    """Changes that the gate should tolerate. Every task in a store must have the same number."""
    notes: Sequence[str] = ()
    """Warnings for the user about the data."""
    resolution: float | Tensor = 0
    """For a Gaussian gate: a floor on the standard deviation, of all features or of each."""
    classes: Sequence[str] = ()
    """The name of each group, if they are classes."""
    names: Sequence[str] = ()
    """With classes: each sample's name, by which one with a doubtful label is listed."""
    fingerprints: Sequence[int] = ()
    """With `extensions`: each sample's fingerprint."""
    prior: ClassStatistics | None = None
    """In an extension: the statistics of the samples learned before, in the same classes."""

    def counts(self, mask: Tensor) -> Tensor:
        """Count each group's samples among those that a mask selects, and those of the prior."""
        if self.prior is None:
            return self.groups[mask].bincount(minlength=int(self.groups.max()) + 1)
        return self.groups[mask].bincount(minlength=len(self.prior.counts)) + self.prior.counts


def validation_mask(folds: Tensor) -> Tensor:
    """Select the validation samples: the user's own split if there is one, else fold 0."""
    return folds == folds.min()


# Training an expert


@dataclass(frozen=True)
class SavedExpert:
    """An expert as the store keeps it."""

    weights: Weights
    details: Json
    """Shown by `tasks`, and handed back when the expert is loaded."""


@dataclass(frozen=True)
class SavedFamily:
    """A family as the store keeps it. One that is yet to be founded is empty."""

    weights: Weights = field(default_factory=dict)
    members: Mapping[str, Json] = field(default_factory=dict)
    """The details of each member's expert, by task name."""


@dataclass(frozen=True)
class Plan:
    """The orchestrator's instructions for training one expert."""

    parent: SavedExpert | None = None
    """The expert to initialise from."""
    transfer: Transfer = "finetune"
    force_parent: bool = False
    """The user asked for this parent or for LwF, so use it even if it validates worse."""
    depth: int | None = None
    """How many of the backbone's last blocks to tune. None leaves it to the workload."""
    lr_scale: float = 1.0
    """A factor on the workload's own learning rate."""
    distillation: float = 1.0
    """The weight of LwF's distillation loss."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The workload's own options, as the user gave them with `--set`."""
    family: SavedFamily | None = None
    """The family that the task will join, for which `Trained.family_update` is wanted."""
    mislabelled: Sequence[int] = ()
    """Samples whose labels are very likely wrong. A correction cannot undo gradient descent."""

    @property
    def is_automatic(self) -> bool:
        """Whether both the depth and the use of the parent are left to validation."""
        return self.depth is None and not self.force_parent


@dataclass(frozen=True)
class SearchSpace:
    """The values that `learn --tune` may put in a plan."""

    depths: Sequence[int | None]
    inherited_depth: int | None
    """The least depth that can use the parent's weights. None if there are none to use."""


@dataclass(frozen=True)
class Trained:
    """A new expert, with an account of its training."""

    expert: SavedExpert
    inherited: bool
    """Whether it was initialised from the parent's weights."""
    transfer: str
    """The method used: "lwf", "finetune", "head" (the backbone stayed frozen) or "scratch"."""
    reason: str
    """An explanation for the user of the choices that training made."""
    score: float
    """The validation score, by which plans are compared. Higher is better."""
    losses: dict[str, float] = field(default_factory=dict)
    """Each loss term's mean over the epoch that was kept."""
    family_update: Weights = field(default_factory=dict)
    """The shared weights of the plan's family, tuned on this task."""


class TrainingSpec(Protocol):
    """Describes one run of gradient descent. `workloads.drill` has a ready-made one."""

    @property
    def title(self) -> str:
        """Shown as progress, and used as the checkpoint key: unique in one expert's training."""

    @property
    def objective(self) -> nn.Module:
        """The module to train. It maps a batch to named loss terms, which are summed."""

    @property
    def epochs(self) -> int:
        """The most epochs to run."""

    @property
    def patience(self) -> int | None:
        """Stop early after this many epochs that beat neither the start nor any earlier epoch.

        With None, every epoch runs and the last is kept, however the others validate.
        """

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches that `batches` yields."""

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return the parameter groups for AdamW, each with its peak `lr`."""

    def batches(self, epoch: int, rank: int, workers: int) -> Iterator[Any]:
        """Yield this worker's shard of each step's batch. All shards are the same size."""

    def validate(self) -> float:
        """Score the current weights on held-out data. Higher is better."""


@runtime_checkable
class Splittable(Protocol):
    """A TrainingSpec whose batches can be split, so that each core takes a part."""

    def split(self, batch: Any) -> list[tuple[Any, float]]:
        """Return each part with its share, by which the parts' losses add up to the batch's."""


@dataclass(frozen=True)
class FitResult:
    """The validation score and the mean training losses of the best epoch."""

    score: float
    losses: dict[str, float]


class Trainer(Protocol):
    """Runs gradient descent for a workload. `Workload.train` runs in every Ray Train worker."""

    workers: int
    """How many there are."""

    def broadcast[T](self, value: T) -> T:
        """Return rank 0's value in every worker. Use it on a decision that rounding could sway."""

    def fit(self, spec: TrainingSpec) -> FitResult:
        """Train the spec's objective, and leave it with the weights of its best epoch."""


# Changing a task


class ClassMapping(NamedTuple):
    """A change to a task's list of classes."""

    classes: Sequence[str]
    """The names afterwards."""
    targets: Sequence[int]
    """Each old class's index among those, or DROPPED. Classes with one target are merged."""

    @classmethod
    def between(cls, old: Iterable[str], new: Sequence[str]) -> ClassMapping:
        """Send each old name to its place among the new ones, and drop those that have none."""
        index = {name: place for place, name in enumerate(new)}
        return cls(new, [index.get(name, DROPPED) for name in old])


@dataclass(frozen=True)
class Extension:
    """What some new data changes in a task."""

    mapping: ClassMapping
    added: Collection[LabelledSample]
    """The samples to learn. The data's other training samples have been learned already."""
    retracted: Mapping[int, Sequence[int]]
    """For those whose label is corrected, by fingerprint: the old classes that counted them."""
    statistics: ClassStatistics
    """The gate's, before the change."""


class Extensions(Protocol):
    """Changes tasks that have classes, with none of their old data."""

    def cache(
        self, data: Data, extension: Extension, folder: Path, advance: Advance, mapper: Mapper
    ) -> GateData:
        """Do what `Workload.cache` does, for the added samples and the user's validation split.

        `Workload.train` is then given this folder, with the task's old expert as the plan's parent.
        """

    def relabel(
        self, expert: SavedExpert, mapping: ClassMapping, statistics: ClassStatistics
    ) -> SavedExpert:
        """Merge or drop an expert's classes. `statistics` are its gate's, after the change."""


# Predicting and evaluating


@dataclass(frozen=True)
class Encoding:
    """A batch of inputs after the computation that all tasks share."""

    features: Tensor
    """[batch, width] in float32 on the CPU: the gates' input."""
    state: Any
    """Whatever the experts need, such as the backbone's activations."""


class Expert(Protocol):
    """One task's model, loaded for inference."""

    def answer(self, encoding: Encoding, rows: Tensor) -> list[Json]:
        """Return a dictionary for each of `rows`, which are [some] indices into the batch.

        Four keys are special, and all are optional. `confidence`, from 0 to 1, is the chance that
        the answer is right if the task is: users see it as `label_confidence`. `ranking` lists up
        to MAX_TOP_K (label, confidence) pairs, best first. `pictures` maps names to PNG files in
        base64. `error` says why this expert cannot answer for the input.
        """


class MemberAnswer(NamedTuple):
    """A family's view of one member, for one input."""

    odds: float
    """In proportion to the probability that the input is this member's."""
    answer: Json
    """The answer if it is, as in `Expert.answer`."""


class FamilyExpert(Protocol):
    """A family's shared model, loaded for inference."""

    def answer(
        self, encoding: Encoding, rows: Tensor, members: Sequence[Collection[str]]
    ) -> list[dict[str, MemberAnswer]]:
        """Return the likeliest few tasks for each of `rows`, among the members given for it."""


class Families(Protocol):
    """Builds and loads the shared models that tell look-alike tasks apart."""

    def join(
        self,
        family: SavedFamily,
        task: str,
        folder: Path,
        update: Weights,
        others: Mapping[str, ClassStatistics],
    ) -> Weights:
        """Return the family's weights once a new task has joined it.

        `folder` is the task's cache, and `update` its `Trained.family_update`. The family may have
        changed since that was trained. `others` are old tasks that join too, with their gates'
        statistics.
        """

    def extend(self, family: SavedFamily, task: str, folder: Path) -> Weights:
        """Return the family's weights once a member has been extended by the data in this cache."""

    def relabel(self, family: SavedFamily, task: str, mapping: ClassMapping) -> Weights:
        """Return the family's weights once a member's classes have been merged or dropped."""

    def load(self, family: SavedFamily) -> FamilyExpert:
        """Load a family for inference."""


@dataclass(frozen=True)
class Outcome:
    """The result for one test sample."""

    truth: Any
    answer: Json
    """The answer of the expert that it was routed to."""
    oracle: Json
    """The answer of its own task's expert."""
    right_task: bool
    known: bool


class InputFile(NamedTuple):
    """One input, as a file that `learn` can read from a class's folder."""

    content: bytes
    suffix: str


class Exportable(NamedTuple):
    """One task's model as a single module, in float32 on the CPU, for `export` to trace."""

    module: nn.Module
    """Maps a batch of inputs to its gate features and its [batch, classes] probabilities."""
    input_name: str
    example: Tensor
    """A batch of two inputs."""
    metadata: Json
    """What a program needs to know to make the inputs."""


class Figure(NamedTuple):
    """A picture for the report."""

    caption: str
    content: bytes
    media_type: str = "image/png"


# The workload itself


@dataclass(frozen=True)
class Foundation:
    """What all tasks in a store share, such as the backbone. It is fixed at creation."""

    settings: Json
    weights: Weights
    gates: GateSettings


@dataclass(frozen=True)
class Demo:
    """Generated data for `expertgate demo`."""

    settings: Json
    """Options for creating the store."""
    tasks: dict[str, Path]
    """Each task's data, in the order to learn them."""
    example: Path
    """A file that holds one input."""
    unseen: Mapping[str, Sequence[bytes]] = field(default_factory=dict)
    """With `stray_distance`: uploads of some classes that the first task lacks, by class."""


class Workload(Protocol):
    """A kind of expert, with its data. Register it under the entry point `expertgate.workloads`."""

    answer_key: str
    """The main key of an answer, such as "label". It is null when the input is unknown."""
    window: int
    """The batch size for bulk prediction."""
    has_pictures: bool = True
    """Whether any of its answers can have `pictures`."""
    explains: bool = False
    """Whether it implements `explain`."""
    takes_text: bool = False
    """Whether an input is a text. Callers may then give strings, and JSON over HTTP."""
    uses_gpu: bool = True
    """Whether it runs on `workloads.hardware.best_device()`. If not, none is reserved for it."""
    layout_options: tuple[str, ...] = ()
    """Which of Data's `exclude`, `as_class` and `images` it supports. The others are refused."""
    families: Families | None = None
    """Without this, close routes are settled in the gates' features alone."""
    extensions: Extensions | None = None
    """Without this, a task can only be replaced. It needs linear gates."""
    stray_distance: float | None = None
    """The mean squared distance in features from a group's centre, beyond which an input is not of
    its class. Without this there is no `discover` and no inbox. With it, the workload implements
    `to_file`, and takes a list of (path, label) pairs as training data."""

    def __init__(self, settings: Json, weights: Weights) -> None:
        """Build the shared model from a store's Foundation. Nothing may be downloaded here."""

    @classmethod
    def found(cls, options: Mapping[str, Any]) -> Foundation:
        """Create (found) a new store's shared model, from the options of `init`."""

    @staticmethod
    def demo(folder: Path) -> Demo:
        """Write a few small tasks into an empty folder."""

    # Learning a task calls these in order.

    @staticmethod
    def survey(data: Data, advance: Advance) -> Survey:
        """Read a task's training data through, and raise ExpertGateError if it is unfit."""

    def check(self, plan: Plan) -> None:
        """Raise ExpertGateError if a plan cannot be followed."""

    def cache(self, data: Data, folder: Path, advance: Advance, mapper: Mapper) -> GateData:
        """Write all that `train` needs into an empty folder, and return the gate's data."""

    def choices(self, parent: SavedExpert | None) -> SearchSpace:
        """Say what `learn --tune` may vary, given this parent."""

    def solve(self, folder: Path, plan: Plan) -> Trained | None:
        """Return what `train` would, if that takes no gradient descent. It then needs no job."""
        return None

    def train(self, folder: Path, plan: Plan, trainer: Trainer) -> Trained:
        """Train an expert on what `cache` wrote."""

    # Prediction calls these in order.

    @staticmethod
    def inputs(data: Data) -> Iterator[Sample]:
        """Yield the inputs in one argument of `predict`, or in one HTTP upload."""

    def decoded_size(self, content: bytes) -> int:
        """Estimate the memory, in bytes, that decoding an upload takes. Be quick, and never raise.

        The server decodes large uploads apart from small ones, and few at a time.
        """
        return 8 * len(content)

    def prepare(self, loaded: Any) -> Any:
        """Decode and preprocess one input, or raise ExpertGateError. It must be thread-safe."""

    def encode(self, prepared: Sequence[Any]) -> Encoding:
        """Run the shared model on a batch of prepared inputs."""

    def expert(self, saved: SavedExpert) -> Expert:
        """Load an expert for inference."""

    def answer_batch(self, encoding: Encoding, pairs: Sequence[tuple[int, Expert]]) -> list[Json]:
        """Return an answer for each (row, expert) pair, in order.

        By default each expert answers its own rows in one call. Override this to serve many experts
        in one pass.
        """
        import torch  # slow to import, and commands such as `tasks` use this module without it

        groups = defaultdict(list)
        for index, (_, expert) in enumerate(pairs):
            groups[id(expert)].append(index)
        answers: dict[int, Json] = {}
        for indices in groups.values():
            expert, rows = pairs[indices[0]][1], torch.tensor([pairs[i][0] for i in indices])
            answers.update(zip(indices, expert.answer(encoding, rows), strict=True))
        return [answers[index] for index in range(len(pairs))]

    def describe(self, prepared: Any) -> Json:
        """Return keys that say what was read of an input, for its record. `text` is shown."""
        return {}

    def explain(self, prepared: Any, expert: Expert, answer: Json) -> dict[str, str]:
        """Draw more `pictures` for an answer. It may be slow: it runs only if a caller asks."""
        return {}

    def to_file(self, loaded: Any) -> InputFile:
        """Return an input that can be read as a file, for the folders that `discover` writes."""
        raise ExpertGateError("This workload cannot write its inputs as files.")

    @staticmethod
    def exportable(settings: Json, weights: Weights, saved: SavedExpert) -> Exportable:
        """Build one task's model from a store's Foundation, for `export`."""
        raise ExpertGateError("Only image tasks can be exported.", "invalid_option")

    # Evaluation and the report

    def tests(self, data: Data, details: Json) -> Iterator[Sample]:
        """Yield the test samples in `data`, for the task whose expert has these details."""

    def measure(self, outcome: Outcome) -> dict[str, float]:
        """Compute the metrics of one test sample."""

    def summarise(self, per_sample: Mapping[str, Sequence[float]]) -> dict[str, float]:
        """Reduce each metric's per-sample values to a task's metrics. By default, by the mean."""
        return {name: fmean(values) for name, values in per_sample.items()}

    def picture(self, prepared: Any) -> bytes | None:
        """Return a small PNG of one input, for the report and for review."""
        return None

    @staticmethod
    def illustrate(load: Callable[[], SavedExpert], examples: Sequence[Outcome]) -> list[Figure]:
        """Draw what an expert learned, for the report. `examples` is empty without test data."""
        return []
