"""What a caller may ask of a prediction, in Python, on the command line or over HTTP."""

from pydantic import Field

from orchestrator.store.versions import Snapshot
from workloads.base import MAX_TOP_K
from workloads.errors import ExpertGateError
from workloads.settings import Names, Settings


class PredictOptions(Settings):
    """The options of one request."""

    task: Names = Field((), description="Route among these tasks only. It may be repeated.")
    reject: bool = Field(True, description="Call an input unknown if no gate recognises it.")
    reject_rate: float | None = Field(
        None, ge=0, le=1, description="The share of familiar inputs that may be called unknown."
    )
    top_k: int | None = Field(
        None, ge=1, le=MAX_TOP_K, description="List this many of the likeliest answers."
    )
    pictures: bool = Field(False, description="Also draw slow pictures, such as heat maps.")

    def check(self, snapshot: Snapshot) -> None:
        """Raise if the options conflict with each other, or with the ensemble."""
        if self.reject_rate is not None and not self.reject:
            raise ExpertGateError(
                "A reject rate does nothing while rejection is off. Leave out one of the two.",
                "invalid_option",
            )
        first = next(iter(snapshot.tasks.values()), None)
        if self.top_k and first and not first.classes:
            raise ExpertGateError(
                "These tasks have no classes, so there are no top answers to list.",
                "invalid_option",
            )


DEFAULTS = PredictOptions()
