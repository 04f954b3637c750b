"""Typed settings that pass between the orchestrator and a workload."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from workloads.errors import ExpertGateError

Transfer = Literal["lwf", "finetune"]

RIDGE = 2.0


def _as_sequence(given: object) -> object:
    return () if given is None else [given] if isinstance(given, str) else given


Names = Annotated[tuple[str, ...], BeforeValidator(_as_sequence)]
"""An option that may be repeated. In Python it takes None, one name, or a list of them."""


class Settings(BaseModel):
    """A pydantic model that is immutable and refuses unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", validate_by_name=True, serialize_by_alias=True
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate a user's options, or raise an ExpertGateError that lists the valid ones."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            faults = "; ".join(
                f"{'.'.join(map(str, fault['loc']))}: {fault['msg'].lower()}"
                for fault in error.errors()
            )
            raise ExpertGateError(
                f"Wrong settings ({faults}). The settings are: {', '.join(cls.model_fields)}.",
                "invalid_option",
            ) from None


class GateSettings(Settings):
    """How a workload's gates are fitted and used. A store fixes these when it is created."""

    kind: str = "linear"
    """`linear` needs features with a mean square of about 1. `gaussian` takes features in any
    units, with NaN for those that an input lacks. `sigmoid` is the paper's."""
    rank: int = Field(128, ge=1)
    """The size of the autoencoder's code. For a Gaussian gate, the most features in a task."""
    temperature: float = Field(1 / 15, gt=0)
    """The temperature of the softmax over the gates' errors (log errors, for linear gates)."""
    lwf_threshold: float | None = 1.0
    """A new expert learns by LwF above this relatedness, else by fine-tuning. None: always LwF."""
    known_quantile: float = Field(0.975, gt=0, le=1)
    """The share of a task's held-out inputs that must pass as known."""

    # The rest concern linear gates only. An alias is the field's key in a store.
    shrinkage: float = Field(1.0, gt=0)
    """The ridge penalty on the code: a direction with this variance is half reconstructed."""
    feature_splits: tuple[int, ...] = Field((), alias="joints")
    """Indices that split the features into parts, which count equally in novelty detection."""
    feature_blocks: tuple[int, ...] = ()
    """Indices that split the features into blocks, which are weighted by their Fisher ratios."""
    ridge: float = Field(RIDGE, gt=0)
    """A discriminant's ridge on a feature of average use, over its within-class variance."""
    novelty_weights: tuple[float, ...] = ()
    """Of each split's z-score and then the classes', to sum them. By default any can stand out."""
    rerank_margin: float = Field(0.3, ge=0, alias="wake_margin")
    """Tasks whose gate error is within this fraction of the best are reranked."""


PAPER_GATES = GateSettings(kind="sigmoid", rank=100, temperature=2, lwf_threshold=0.85)
