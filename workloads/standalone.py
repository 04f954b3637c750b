"""A base for workloads whose experts are small models with no backbone in common."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field

from workloads.base import Choices, Demo, Foundation, Json, Plan, SavedExpert, Weights, Workload
from workloads.errors import ExpertGateError
from workloads.settings import GateSettings, Settings


class TrainingOptions(Settings):
    """What `learn --set` takes."""

    steps: int = Field(1500, ge=10)
    seed: int = Field(0, ge=0, lt=2**32)


class Standalone(Workload):
    gates: ClassVar[GateSettings]
    options: ClassVar[type[Settings]] = TrainingOptions
    window = 64

    def __init__(self, settings: Json, weights: Weights) -> None:
        """The store fixes nothing but the gates' settings."""

    @classmethod
    def found(cls, options: Mapping[str, Any]) -> Foundation:
        if options:
            raise ExpertGateError(
                f"A store of this workload has no setting {next(iter(options))!r}. Leave it out."
            )
        return Foundation({}, {}, cls.gates)

    @staticmethod
    def demo(folder: Path) -> Demo:
        raise ExpertGateError("This workload has no demo. Learn from your own data.")

    def check(self, plan: Plan) -> None:
        if plan.depth is not None:
            raise ExpertGateError("These experts share no backbone. Leave out --depth.")
        self.options.parse(plan.options)

    def choices(self, parent: SavedExpert | None) -> Choices:
        return Choices([None], 0 if parent else None)
