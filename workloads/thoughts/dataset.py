"""A task's training data, as pairs of consecutive steps."""

import json
from itertools import compress
from pathlib import Path
from typing import NamedTuple, Self

import safetensors.torch
import torch
from torch import Tensor

from workloads.base import VALIDATION_ONLY, Data, validation_mask
from workloads.errors import ExpertGateError
from workloads.reading.files import LEARNED
from workloads.series import series_folds
from workloads.spelling import option
from workloads.thoughts.logs import Segment, name_key, read_logs

MIN_PAIRS = 30
MIN_CHANGES = 10
"""A monotonic column is a running total only if it changes this often, unlike a one-off switch."""


class PairDataset(NamedTuple):
    """All of a task's (step, next step) pairs, with their folds and warnings for the user."""

    names: list[str]
    pairs: Tensor
    """[samples, 2, variables]: each row, and the next."""
    folds: Tensor
    notes: list[str]

    @classmethod
    def read(cls, data: Data) -> Self:
        """Read and check the training and validation splits."""
        if data.skip_unreadable:
            raise ExpertGateError(
                f"This workload skips no rows. Leave out {option('skip_unreadable')}.",
                "invalid_option",
            )
        parts = [
            (segment, split == "validation")
            for split in LEARNED
            for segment in read_logs(data, split)
        ]
        gaps = len(parts) - len({segment.episode for segment, _ in parts})
        parts = [
            (segment, is_validation) for segment, is_validation in parts if len(segment.values) > 1
        ]
        lengths = [len(segment.values) - 1 for segment, _ in parts]
        validation_only = [is_validation for _, is_validation in parts]
        if (count := sum(lengths) - sum(compress(lengths, validation_only))) < MIN_PAIRS:
            raise ExpertGateError(
                f"There are {count} pairs of steps in a row to train on. Give at least {MIN_PAIRS}."
            )
        names = list(parts[0][0].names)
        pairs = torch.cat(
            [_align_columns(segment, parts[0][0]).unfold(0, 2, 1).mT for segment, _ in parts]
        )
        dataset = cls(names, pairs, series_folds(lengths, validation_only), [])
        if dataset.varying.sum() < 2:
            raise ExpertGateError(
                "Fewer than two columns ever change. Give a log in which more do."
            )
        if constant := [
            repr(n) for n, varies in zip(names, dataset.varying, strict=True) if not varies
        ]:
            dataset.notes.append(
                f"These never change, so only the gate reads them: {', '.join(constant)}."
            )
        if texts := parts[0][0].text_columns:
            dataset.notes.append(
                f"These hold no numbers, and are not used: {', '.join(map(repr, texts))}."
            )
        if gaps:
            dataset.notes.append(f"Gaps in the steps: {gaps}. No prediction is learned across one.")
        return dataset

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read what `save` wrote. The notes are not kept."""
        tensors = safetensors.torch.load_file(folder / "tensors")
        return cls(
            json.loads((folder / "names").read_text()), tensors["pairs"], tensors["folds"], []
        )

    def save(self, folder: Path) -> None:
        """Write the dataset into a cache folder."""
        (folder / "names").write_text(json.dumps(self.names))
        safetensors.torch.save_file({"pairs": self.pairs, "folds": self.folds}, folder / "tensors")

    @property
    def held_out(self) -> Tensor:
        """[samples]: a mask of the validation pairs."""
        return validation_mask(self.folds)

    @property
    def varying(self) -> Tensor:
        """[variables]: a mask of those that are not constant in the training pairs."""
        low, high = self.pairs[~self.held_out].flatten(0, 1).aminmax(dim=0)
        return low < high

    @property
    def cumulative(self) -> Tensor:
        """[variables]: a mask of the running totals, which never return to a level once seen."""
        changes = self.pairs[self.folds != VALIDATION_ONLY].flatten(0, 1).diff(dim=0)
        rises, falls = (changes > 0).sum(0), (changes < 0).sum(0)
        return (rises * falls == 0) & (rises + falls >= MIN_CHANGES)


def _align_columns(segment: Segment, first: Segment) -> Tensor:
    """Return a segment's values with its columns in the order of the first segment's."""
    present, wanted = list(map(name_key, segment.names)), list(map(name_key, first.names))
    if unmatched := sorted(set(present) ^ set(wanted)):
        raise ExpertGateError(
            f"Only one of {first.episode} and {segment.episode} has the column {unmatched[0]!r}. "
            "Give all of a task's files the same columns."
        )
    return segment.values[:, [present.index(name) for name in wanted]]
