"""Conscious prediction, as the orchestrator sees it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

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
from workloads.rows import Rows
from workloads.settings import GateSettings
from workloads.standalone import Standalone
from workloads.thoughts.expert import Thinker
from workloads.thoughts.graph import draw_graph
from workloads.thoughts.logs import MAX_VARIABLES, key, read_logs
from workloads.thoughts.queries import Query, gate_features, read_queries, slots_of, to_query
from workloads.thoughts.record import Record
from workloads.thoughts.training import train
from workloads.thoughts.worlds import write_demo

GATE_SAMPLES = 4096
ANY_LEVEL = 1e9
"""The gate's resolution for a running total, so that only its changes count."""


class Thoughts(Standalone):
    draws = False
    answer_key = "statement"
    gates = GateSettings(
        kind="gaussian", rank=2 * MAX_VARIABLES, known_quantile=0.99, lwf_threshold=None
    )

    @staticmethod
    def demo(folder: Path) -> Demo:
        return write_demo(folder)

    @staticmethod
    def survey(data: Data, advance: Advance) -> Survey:
        return Survey(len(Record.read(data).pairs))

    def cache(self, data: Data, folder: Path, advance: Advance, mapper: Mapper) -> GateData:
        (record := Record.read(data)).save(folder)
        rows = torch.linspace(0, len(record.pairs) - 1, GATE_SAMPLES).long().unique()
        features, folds = Rows(folder / "features"), record.folds[rows]
        features.append(gate_features(record.names, record.pairs[rows]))
        advance(len(record.pairs))
        resolution = torch.zeros(features.width)
        resolution[slots_of(record.names)[record.totals]] = ANY_LEVEL
        groups = torch.zeros_like(folds)
        return GateData(features, groups, folds, notes=record.notes, resolution=resolution)

    def train(self, folder: Path, plan: Plan, trainer: Trainer) -> Trained:
        return train(folder, plan, trainer)

    @staticmethod
    def inputs(data: Data) -> Iterator[Sample]:
        return read_queries(data)

    def tests(self, data: Data, details: Json) -> Iterator[Sample]:
        """Three steps each: the gates never see the one that is predicted."""
        predicted = set(map(key, details["variables"]))
        for episode, names, values, _ in read_logs(data, "test"):
            for at in range(2, len(values)):
                steps = zip(map(key, names), values[at - 1 : at + 1].T.tolist(), strict=True)
                truth = {name: own for name, own in steps if name in predicted}
                yield Sample(
                    f"{episode}, row {at}", partial(Query, names, values[at - 2 : at]), truth
                )

    def prepare(self, loaded: Any) -> Query:
        return to_query(loaded)

    def encode(self, prepared: Sequence[Query]) -> Encoding:
        features = [gate_features(query.names, query.rows[None]) for query in prepared]
        return Encoding(torch.cat(features), prepared)

    def expert(self, saved: SavedExpert) -> Thinker:
        return Thinker(saved)

    @staticmethod
    def illustrate(load: Callable[[], SavedExpert], examples: Sequence[Outcome]) -> list[Figure]:
        caption = (
            "Arrows run to a variable from those that it attends to; a filled dot, from itself."
        )
        return [Figure(caption, draw_graph(load().details["graph"]), "image/svg+xml")]

    def measure(self, outcome: Outcome) -> dict[str, float]:
        """Where another task's expert says nothing of a variable, it is taken to stay as it is."""
        thoughts = {key(name): own for name, own in outcome.answer.get("thoughts", {}).items()}
        figures, verified = {}, []
        for name, (latest, actual) in outcome.truth.items():
            thought = thoughts.get(name, {"value": latest, "margin": 0})
            figures[f"miss {name}"] = (thought["value"] - actual) ** 2
            figures[f"change {name}"] = (latest - actual) ** 2
            verified.append(abs(thought["value"] - actual) < thought["margin"])
        return figures | {"verified": fmean(verified)}

    def summarise(self, figures: Mapping[str, Sequence[float]]) -> dict[str, float]:
        totals = {name: sum(own) for name, own in figures.items()}
        ratios = [
            totals[name.replace("change", "miss", 1)] / total
            for name, total in totals.items()
            if name.startswith("change ") and total
        ]
        errors = {"error_ratio": fmean(ratios)} if ratios else {}
        return errors | {"verified": fmean(figures["verified"])}
