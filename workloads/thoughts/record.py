"""A regime's log as pairs of steps, ready to learn from."""

import json
from pathlib import Path
from typing import NamedTuple, Self

import safetensors.torch
import torch
from torch import Tensor

from workloads.base import VALIDATION_ONLY, Data, validation_mask
from workloads.errors import ExpertGateError
from workloads.reading.files import LEARNED
from workloads.series import series_folds
from workloads.thoughts.logs import Stretch, key, read_logs

MIN_PAIRS = 30
LEAST_TICKS = 10
"""A switch that is thrown once is no running total."""


class Record(NamedTuple):
    names: list[str]
    pairs: Tensor
    """[samples, 2, variables]: each row, and the next."""
    folds: Tensor
    notes: list[str]

    @classmethod
    def read(cls, data: Data) -> Self:
        if data.skip_unreadable:
            raise ExpertGateError("This workload skips no rows. Leave out --skip-unreadable.")
        parts = [
            (own, split == "validation") for split in LEARNED for own in read_logs(data, split)
        ]
        gaps = len(parts) - len({own.episode for own, _ in parts})
        parts = [(own, aside) for own, aside in parts if len(own.values) > 1]
        lengths, set_aside = [len(own.values) - 1 for own, _ in parts], [a for _, a in parts]
        if (count := sum(len(own.values) - 1 for own, aside in parts if not aside)) < MIN_PAIRS:
            raise ExpertGateError(
                f"There are {count} pairs of steps in a row to train on. Give at least {MIN_PAIRS}."
            )
        names = list(parts[0][0].names)
        pairs = torch.cat([_in_order(own, parts[0][0]).unfold(0, 2, 1).mT for own, _ in parts])
        record = cls(names, pairs, series_folds(lengths, set_aside), [])
        if record.varying.sum() < 2:
            raise ExpertGateError(
                "Fewer than two columns ever change. Give a log in which more do."
            )
        if still := [
            repr(n) for n, varies in zip(names, record.varying, strict=True) if not varies
        ]:
            record.notes.append(
                f"These never change, so only the gate reads them: {', '.join(still)}."
            )
        if texts := parts[0][0].passed_over:
            record.notes.append(
                f"These hold no numbers, and are not used: {', '.join(map(repr, texts))}."
            )
        if gaps:
            record.notes.append(f"Gaps in the steps: {gaps}. No prediction is learned across one.")
        return record

    @classmethod
    def load(cls, folder: Path) -> Self:
        tensors = safetensors.torch.load_file(folder / "record")
        return cls(
            json.loads((folder / "names").read_text()), tensors["pairs"], tensors["folds"], []
        )

    def save(self, folder: Path) -> None:
        (folder / "names").write_text(json.dumps(self.names))
        safetensors.torch.save_file({"pairs": self.pairs, "folds": self.folds}, folder / "record")

    @property
    def held_out(self) -> Tensor:
        return validation_mask(self.folds)

    @property
    def varying(self) -> Tensor:
        least, most = self.pairs[~self.held_out].flatten(0, 1).aminmax(dim=0)
        return least < most

    @property
    def totals(self) -> Tensor:
        """Which columns only ever run one way, and so will never again be as they were."""
        changes = self.pairs[self.folds != VALIDATION_ONLY].flatten(0, 1).diff(dim=0)
        rises, falls = (changes > 0).sum(0), (changes < 0).sum(0)
        return (rises * falls == 0) & (rises + falls >= LEAST_TICKS)


def _in_order(stretch: Stretch, first: Stretch) -> Tensor:
    own, wanted = list(map(key, stretch.names)), list(map(key, first.names))
    if odd := sorted(set(own) ^ set(wanted)):
        raise ExpertGateError(
            f"Only one of {first.episode} and {stretch.episode} has the column {odd[0]!r}. "
            "Give all of a task's files the same columns."
        )
    return stretch.values[:, [own.index(name) for name in wanted]]
