"""Typed settings that pass between the orchestrator and a workload."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from workloads.errors import ExpertGateError

Transfer = Literal["lwf", "finetune"]


def _listed(given: object) -> object:
    return () if given is None else [given] if isinstance(given, str) else given


Names = Annotated[tuple[str, ...], BeforeValidator(_listed)]
"""An option that may be repeated. In Python it takes None, one name, or a list of them."""


class Settings(BaseModel):
    """Immutable, and strict about unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate what a user gave."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            faults = "; ".join(
                f"{'.'.join(map(str, fault['loc']))}: {fault['msg'].lower()}"
                for fault in error.errors()
            )
            raise ExpertGateError(
                f"Wrong settings ({faults}). The settings are: {', '.join(cls.model_fields)}."
            ) from None


class GateSettings(Settings):
    """How a workload wants its gates made and read. A store fixes these when it is created."""

    kind: Literal["linear", "sigmoid", "gaussian"] = "linear"
    """A linear gate needs features with a mean square of about 1. A Gaussian one takes them in any
    units, with NaN for those that an input lacks."""
    rank: int = Field(128, ge=1)
    """Units in the autoencoder's code. A Gaussian gate needs one for each feature of its task."""
    temperature: float = Field(1 / 15, gt=0)
    """Of the softmax over gates. For linear gates, the softmax is over log errors."""
    lwf_threshold: float | None = 1.0
    """Above this relatedness a child learns by LwF, and else by fine-tuning. None: always LwF."""
    known_quantile: float = Field(0.975, gt=0, le=1)
    """The share of a task's held-out inputs that its gate recognises."""

    # The rest concern linear gates only.
    shrinkage: float = Field(1.0, gt=0)
    """A direction with this variance is half reconstructed. Features have mean square 1."""
    joints: tuple[int, ...] = ()
    """Where the features divide into parts, which weigh alike in calling an input unknown."""
    wake_margin: float = Field(0.3, ge=0)
    """An expert is woken if its gate's error is within this fraction of the least."""


PAPER_GATES = GateSettings(kind="sigmoid", rank=100, temperature=2, lwf_threshold=0.85)
