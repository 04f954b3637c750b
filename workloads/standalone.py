"""A base for workloads whose experts are small models with no backbone in common."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field

from workloads.base import Demo, Foundation, Json, Plan, SavedExpert, SearchSpace, Weights, Workload
from workloads.errors import ExpertGateError
from workloads.settings import GateSettings, Settings
from workloads.spelling import option


class TrainingOptions(Settings):
    """The options that `learn` takes in `options`, or with `--set` on the command line."""

    steps: int = Field(1500, ge=10)
    seed: int = Field(0, ge=0, lt=2**32)


class Standalone(Workload):
    """A workload with no shared weights. A subclass sets `gates`, and may set `options`."""

    gates: ClassVar[GateSettings]
    options: ClassVar[type[Settings]] = TrainingOptions
    window = 64

    def __init__(self, settings: Json, weights: Weights) -> None:
        """Load nothing: the store holds only the gates' settings."""

    @classmethod
    def found(cls, options: Mapping[str, Any]) -> Foundation:
        """Return a Foundation with only the gates' settings. Any option is refused."""
        if options:
            raise ExpertGateError(
                f"A store of this workload has no setting {next(iter(options))!r}. Leave it out.",
                "invalid_option",
            )
        return Foundation({}, {}, cls.gates)

    @staticmethod
    def demo(folder: Path) -> Demo:
        """Refuse, unless a subclass generates demo data."""
        raise ExpertGateError(
            "This workload has no demo. Learn from your own data.", "invalid_option"
        )

    def check(self, plan: Plan) -> None:
        """Refuse a depth, and validate the plan's options."""
        if plan.depth is not None:
            raise ExpertGateError(
                f"These experts share no backbone. Leave out {option('depth')}.", "invalid_option"
            )
        self.options.parse(plan.options)

    def choices(self, parent: SavedExpert | None) -> SearchSpace:
        """Offer no depths: a search varies only the other hyperparameters."""
        return SearchSpace([None], 0 if parent else None)
