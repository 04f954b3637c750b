"""What a user may ask of `learn`."""

from typing import Any, Literal

from pydantic import Field

from orchestrator.data import ReadOptions
from workloads.errors import ExpertGateError


class LearnOptions(ReadOptions):
    depth: int | None = Field(None, ge=0)
    """Blocks that the expert owns; by default, chosen on validation data."""
    parent: str | None = None
    """The task to start from; by default, the most related."""
    transfer: Literal["auto", "lwf", "finetune"] = "auto"
    """By default, LwF above the store's relatedness threshold and fine-tuning below it."""
    tune: int = Field(1, ge=1)
    """How many plans to try; the first is the default one."""
    workers: int = Field(1, ge=1)
    """That extract features and train, side by side."""
    gpu: bool | None = None
    """Whether each has a GPU; by default, if the cluster has any."""
    replace: bool = False
    """Whether a task may take the place of one that has its name."""
    skip_unreadable: bool = False
    options: dict[str, Any] = Field(default_factory=dict)
    """The workload's own."""

    def check(self, tasks: set[str]) -> None:
        """`tasks` are those that could be the parent."""
        if self.parent is not None and self.parent not in tasks:
            raise ExpertGateError(
                f"The store has no other task named {self.parent!r} to be the parent. "
                "`expertgate tasks` lists those that it has."
            )
        if self.depth == 0 and self.tune > 1:
            raise ExpertGateError(
                "At depth 0 there is nothing for --tune to vary. Leave out one of the two."
            )
        if self.transfer == "lwf" and not tasks:
            raise ExpertGateError(
                "LwF needs a parent, and the store has no other task. Leave out --transfer."
            )
