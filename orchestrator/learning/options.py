"""The options of `learn`."""

from collections.abc import Collection
from itertools import compress
from typing import Any, Literal, Self

from pydantic import Field

from orchestrator.data.staging import ReadOptions
from workloads.errors import ExpertGateError
from workloads.spelling import command, option


class LearnOptions(ReadOptions):
    """What a user may ask of `learn`, beside how to read the data."""

    depth: int | None = Field(None, ge=0)
    """How many of the backbone's last blocks to tune. By default, validation decides."""
    parent: str | None = None
    """The task whose expert to start from. By default, the most related."""
    transfer: Literal["auto", "lwf", "finetune"] = "auto"
    """By default, LwF above the store's relatedness threshold and fine-tuning below it."""
    tune: int = Field(1, ge=1)
    """How many plans to try with Ray Tune, counting the default one."""
    workers: int = Field(1, ge=1)
    """How many workers extract features and train."""
    gpu: bool | None = None
    """Whether each worker has a GPU. By default it does if the cluster has any."""
    replace: bool = False
    """Whether a task may replace one that has its name."""
    extend: bool = False
    """Whether the data adds to, and corrects, the tasks that have its names."""
    skip_unreadable: bool = False
    """Whether to learn without the samples that cannot be read."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The workload's own options."""

    def for_task(self, exists: bool) -> Self:
        """Return those of the options that apply to an extension, or else to a new task."""
        if not exists:
            return self.model_copy(update={"extend": False})
        unused = {"parent": None, "transfer": "auto", "tune": 1}
        depth = 0 if self.depth == 0 else None
        return self.model_copy(update=unused | {"extend": True, "depth": depth})

    def check(self, tasks: Collection[str]) -> None:
        """Raise if the options conflict with each other, or with the possible parents."""
        unused = [self.replace, self.depth, self.parent, self.transfer != "auto", self.tune > 1]
        names = compress(["replace", "depth", "parent", "transfer", "tune"], unused)
        if self.extend and (name := next(names, None)):
            raise ExpertGateError(
                f"An extension starts from the task's own expert, so {option(name)} does not go "
                f"with {option('extend')}. Leave one out.",
                "invalid_option",
            )
        if self.parent is not None and self.parent not in tasks:
            raise ExpertGateError(
                f"The store has no other task named {self.parent!r} to be the parent. "
                f"{command('tasks')} lists those that it has.",
                "task_not_found",
            )
        if self.depth == 0 and self.tune > 1:
            raise ExpertGateError(
                f"At depth 0 there is nothing for {option('tune')} to vary. "
                "Leave out one of the two.",
                "invalid_option",
            )
        if self.transfer == "lwf" and not tasks:
            raise ExpertGateError(
                "LwF needs a parent, and the store has no other task. "
                f"Leave out {option('transfer')}.",
                "invalid_option",
            )
