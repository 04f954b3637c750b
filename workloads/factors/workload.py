"""Controllable factors, as the orchestrator sees them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from workloads.base import (
    Advance,
    Data,
    Demo,
    Encoding,
    Figure,
    GateData,
    Json,
    Mapper,
    Outcome,
    Plan,
    Sample,
    SavedExpert,
    Survey,
    Trained,
    Trainer,
)
from workloads.factors.cache import survey, write_cache
from workloads.factors.expert import Controls
from workloads.factors.logs import TRUE_FACTOR, read_queries, read_transitions
from workloads.factors.queries import Query, to_query
from workloads.factors.scores import mutual_information_gap, worst_correlation
from workloads.factors.states import MAX_SIDE, MAX_VALUES, gate_features
from workloads.factors.training import FactorOptions, train
from workloads.factors.worlds import write_demo
from workloads.pictures import pixels_of, png, to_bytes
from workloads.reading.files import files_of
from workloads.reading.images import decoded_size, is_image
from workloads.reading.objects import is_json
from workloads.reading.tables import is_table
from workloads.settings import GateSettings
from workloads.standalone import Standalone

INPUTS = "Give a state's image, a query in a .json file, or a table with a state column."


class Factors(Standalone):
    answer_key = "factors"
    options = FactorOptions
    gates = GateSettings(kind="gaussian", rank=MAX_VALUES, known_quantile=0.99, lwf_threshold=0.5)

    @staticmethod
    def demo(folder: Path) -> Demo:
        return write_demo(folder)

    @staticmethod
    def survey(data: Data, advance: Advance) -> Survey:
        return survey(data, advance)

    def cache(self, data: Data, folder: Path, advance: Advance, mapper: Mapper) -> GateData:
        return write_cache(data, folder, advance)

    def train(self, folder: Path, plan: Plan, trainer: Trainer) -> Trained:
        return train(folder, plan, trainer)

    @staticmethod
    def inputs(data: Data) -> Iterator[Sample]:
        if not isinstance(source := data.source, str | PathLike):
            yield Sample("query", lambda: source)
            return
        files = files_of(source, None, _is_input, INPUTS)
        for file in list(filter(is_table, files)) or files:  # a table's own images are not inputs
            if is_table(file):
                yield from read_queries(file, data.columns)
            else:
                yield Sample(str(file), partial(Path, file))

    def tests(self, data: Data, details: Json) -> Iterator[Sample]:
        for row in read_transitions(data, "test"):
            query = partial(Query, row.state, [row.action], row.next_state)
            yield Sample(row.place, query, (row, details["same_as"].get(row.action, row.action)))

    def prepare(self, loaded: Any) -> Query:
        return to_query(loaded)

    def decoded_size(self, content: bytes) -> int:
        return decoded_size(content, MAX_SIDE) or super().decoded_size(content)

    def encode(self, prepared: Sequence[Query]) -> Encoding:
        return Encoding(torch.stack([gate_features(query.state) for query in prepared]), prepared)

    def expert(self, saved: SavedExpert) -> Controls:
        return Controls(saved)

    def picture(self, prepared: Query) -> bytes | None:
        return png(to_bytes(prepared.state)) if prepared.state.dim() > 1 else None

    @staticmethod
    def illustrate(load: Callable[[], SavedExpert], examples: Sequence[Outcome]) -> list[Figure]:
        saved = load()
        raised_by = ", ".join(saved.details["factors"])
        caption = f"Each row raises one factor, as these actions do: {raised_by}."
        return [Figure(caption, Controls(saved).traversals())]

    def measure(self, outcome: Outcome) -> dict[str, float]:
        """An action counts only where it was not blocked, which an expert cannot foresee."""
        (row, action), answer = outcome.truth, outcome.answer
        figures: dict[str, float] = {
            f"learned {at}": value for at, value in enumerate(outcome.oracle["factors"])
        }
        if not row.state.equal(row.next_state):
            guess = row.state if "error" in answer else _state_after(answer)
            figures["right"] = outcome.right_task and answer["actions"] == {action: 1}
            figures["miss"] = float((guess - row.next_state).square().sum())
            figures["change"] = float((row.state - row.next_state).square().sum())
        return {**figures, **row.factors}

    def summarise(self, figures: Mapping[str, Sequence[float]]) -> dict[str, float]:
        metrics = {}
        if "right" in figures:
            metrics["action_accuracy"] = fmean(figures["right"])
            metrics["error_ratio"] = sum(figures["miss"]) / sum(figures["change"])
        learned = [own for name, own in figures.items() if name.startswith("learned ")]
        true = [own for name, own in figures.items() if TRUE_FACTOR.match(name)]
        if true and all(len(own) == len(learned[0]) > 1 for own in true):
            both = np.array(learned).T, np.array(true).T
            metrics |= {
                "correlation": worst_correlation(*both),
                "mig": mutual_information_gap(*both),
            }
        return metrics


def _is_input(file: Path) -> bool:
    return is_table(file) or is_json(file) or is_image(file)


def _state_after(answer: Json) -> torch.Tensor:
    if "state_after" in answer:
        return torch.tensor(answer["state_after"])
    return pixels_of(answer["pictures"]["after"]) / 255
