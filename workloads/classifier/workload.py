"""The part of a classification workload that is the same for every kind of input."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar, cast

from workloads.base import (
    Advance,
    Data,
    Encoding,
    Expert,
    FitResult,
    GateData,
    Json,
    Mapper,
    Outcome,
    Plan,
    Sample,
    SavedExpert,
    SearchSpace,
    Survey,
    Trained,
    Trainer,
    TrainingSpec,
    Workload,
)
from workloads.classifier.backbone import Backbone
from workloads.classifier.cache import ExtensionCache, TaskCache
from workloads.classifier.caching import cache_task
from workloads.classifier.depths import check_depth, depth_of, searched_depths
from workloads.classifier.expert import Classifier, answer_pairs
from workloads.classifier.extending import ClassifierExtensions, Extending
from workloads.classifier.family import AdapterFamilies
from workloads.classifier.reader import Reader
from workloads.classifier.survey import survey
from workloads.classifier.training import Training
from workloads.errors import ExpertGateError
from workloads.spelling import command, option

KNOWN_QUANTILE = 0.97


class ClassifierWorkload(Workload):
    """Classifies inputs, with one frozen backbone for all tasks and an expert for each."""

    answer_key = "label"
    reader: ClassVar[Reader]

    def __init__(self, backbone: Backbone) -> None:
        self.backbone = backbone
        self.families = AdapterFamilies(backbone)
        self.extensions = ClassifierExtensions(backbone, self.reader)

    @classmethod
    def survey(cls, data: Data, advance: Advance) -> Survey:
        """Read every training sample, and check the classes."""
        return survey(cls.reader, data, advance)

    def cache(self, data: Data, folder: Path, advance: Advance, mapper: Mapper) -> GateData:
        """Cache each sample's input and features, and return the gate's training data."""
        return cache_task(self.backbone, self.reader, data, folder, advance, mapper)

    def check(self, plan: Plan) -> None:
        """Refuse workload options, and any depth that cannot be trained."""
        if plan.options:
            raise ExpertGateError(
                f"Classification has no options of its own. Leave out {option('options')}.",
                "invalid_option",
            )
        check_depth(plan, len(self.backbone))

    def solve(self, folder: Path, plan: Plan) -> Trained | None:
        """Fit a head or add to statistics, unless an adapter is to be tuned."""
        self.check(plan)
        training = self._training(folder, plan, ClosedForm())
        return training.run() if training.is_closed_form() else None

    def train(self, folder: Path, plan: Plan, trainer: Trainer) -> Trained:
        """Fit a head, and train an adapter if that is worth having."""
        self.check(plan)
        return self._training(folder, plan, trainer).run()

    def choices(self, parent: SavedExpert | None) -> SearchSpace:
        """Return the depths to search, and the least that can inherit from the parent."""
        return SearchSpace(searched_depths(len(self.backbone)), depth_of(parent) or None)

    def tests(self, data: Data, details: Json) -> Iterator[Sample]:
        """Yield the test samples, and refuse any of a class that the task never learned."""
        classes = set(details["classes"])
        for sample in self.reader.layout(data).read("test"):
            if sample.truth is not None and sample.truth not in classes:
                listing = command("tasks", as_json=True)
                raise ExpertGateError(
                    f"{sample.name} is of the class {sample.truth!r}, which this task never "
                    f"learned. Check its spelling against the classes in {listing}, or remove it."
                )
            yield sample

    def expert(self, saved: SavedExpert) -> Classifier:
        """Load a classifier onto the shared backbone."""
        return Classifier.load(self.backbone, saved)

    def answer_batch(self, encoding: Encoding, pairs: Sequence[tuple[int, Expert]]) -> list[Json]:
        """Run the rows of different experts through their adapters in shared passes."""
        return answer_pairs(self.backbone, encoding, cast(Sequence[tuple[int, Classifier]], pairs))

    def measure(self, outcome: Outcome) -> dict[str, float]:
        """Score the label as routed, given the true task, and counting a rejection as wrong."""
        correct = outcome.right_task and outcome.answer["label"] == outcome.truth
        return {
            "accuracy": correct,
            "oracle_accuracy": outcome.oracle["label"] == outcome.truth,
            "label_accuracy": outcome.answer["label"] == outcome.truth,
            "answered_accuracy": correct and outcome.known,
        }

    def _training(self, folder: Path, plan: Plan, trainer: Trainer) -> Training | Extending:
        if ExtensionCache.exists(folder):
            return Extending(self.backbone, ExtensionCache(folder), plan, trainer)
        return Training(self.backbone, TaskCache(folder, plan.mislabelled), plan, trainer)


class ClosedForm:
    """The `Trainer` of an expert that takes no gradient descent."""

    workers = 1

    def broadcast[T](self, value: T) -> T:
        """There is no other worker."""
        return value

    def fit(self, spec: TrainingSpec) -> FitResult:
        """It is never called."""
        raise AssertionError(f"{spec.title} has no closed form")
