"""The thoughts workload: one-step forecasts of named variables, each with its reasons."""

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
from workloads.thoughts.dataset import PairDataset
from workloads.thoughts.expert import ThoughtsExpert
from workloads.thoughts.graph import draw_graph
from workloads.thoughts.logs import MAX_VARIABLES, name_key, read_logs
from workloads.thoughts.queries import Query, gate_features, hash_buckets, read_queries, to_query
from workloads.thoughts.synthetic import write_demo
from workloads.thoughts.training import train

GATE_SAMPLES = 4096
CUMULATIVE_RESOLUTION = 1e9
"""The gate's standard deviation for a running total: so large that only its changes count."""


class Thoughts(Standalone):
    """Forecasts a multivariate time series, with a sparse model for each regime."""

    has_pictures = False
    answer_key = "statement"
    uses_gpu = False
    gates = GateSettings(
        kind="gaussian", rank=2 * MAX_VARIABLES, known_quantile=0.99, lwf_threshold=None
    )

    @staticmethod
    def demo(folder: Path) -> Demo:
        """Write logs of three synthetic systems."""
        return write_demo(folder)

    @staticmethod
    def survey(data: Data, advance: Advance) -> Survey:
        """Read and check the training logs."""
        return Survey(len(PairDataset.read(data).pairs))

    def cache(self, data: Data, folder: Path, advance: Advance, mapper: Mapper) -> GateData:
        """Cache the pairs of steps, and return an evenly spaced subset for the gate."""
        (dataset := PairDataset.read(data)).save(folder)
        rows = torch.linspace(0, len(dataset.pairs) - 1, GATE_SAMPLES).long().unique()
        features, folds = Rows(folder / "features"), dataset.folds[rows]
        features.append(gate_features(dataset.names, dataset.pairs[rows]))
        advance(len(dataset.pairs))
        resolution = torch.zeros(features.width)
        resolution[hash_buckets(dataset.names)[dataset.cumulative]] = CUMULATIVE_RESOLUTION
        groups = torch.zeros_like(folds)
        return GateData(features, groups, folds, notes=dataset.notes, resolution=resolution)

    def train(self, folder: Path, plan: Plan, trainer: Trainer) -> Trained:
        """Train an expert on the cached pairs."""
        return train(folder, plan, trainer)

    @staticmethod
    def inputs(data: Data) -> Iterator[Sample]:
        """Yield a query for the end of each episode."""
        return read_queries(data)

    def tests(self, data: Data, details: Json) -> Iterator[Sample]:
        """Yield each window of three steps: two are the query, and the third is the truth."""
        predicted = set(map(name_key, details["variables"]))
        for episode, names, values, _ in read_logs(data, "test"):
            for at in range(2, len(values)):
                steps = zip(map(name_key, names), values[at - 1 : at + 1].T.tolist(), strict=True)
                truth = {name: numbers for name, numbers in steps if name in predicted}
                yield Sample(
                    f"{episode}, row {at}", partial(Query, names, values[at - 2 : at]), truth
                )

    def prepare(self, loaded: Any) -> Query:
        """Parse one query."""
        return to_query(loaded)

    def encode(self, prepared: Sequence[Query]) -> Encoding:
        """Compute each query's gate features. The experts get the queries."""
        features = [gate_features(query.names, query.rows[None]) for query in prepared]
        return Encoding(torch.cat(features), prepared)

    def expert(self, saved: SavedExpert) -> ThoughtsExpert:
        """Load an expert for inference."""
        return ThoughtsExpert(saved)

    @staticmethod
    def illustrate(load: Callable[[], SavedExpert], examples: Sequence[Outcome]) -> list[Figure]:
        """Draw the attention graph."""
        caption = (
            "Arrows run to a variable from those that it attends to; a filled dot, from itself."
        )
        return [Figure(caption, draw_graph(load().details["graph"]), "image/svg+xml")]

    def measure(self, outcome: Outcome) -> dict[str, float]:
        """Return squared errors for the forecast and for persistence, and interval coverage.

        If the answering expert lacks a variable, its forecast is taken to be the latest value.
        """
        forecasts = {
            name_key(name): forecast
            for name, forecast in outcome.answer.get("thoughts", {}).items()
        }
        metrics, covered = {}, []
        for name, (latest, actual) in outcome.truth.items():
            forecast = forecasts.get(name, {"value": latest, "margin": 0})
            metrics[f"error {name}"] = (forecast["value"] - actual) ** 2
            metrics[f"persistence {name}"] = (latest - actual) ** 2
            covered.append(abs(forecast["value"] - actual) < forecast["margin"])
        return metrics | {"verified": fmean(covered)}

    def summarise(self, per_sample: Mapping[str, Sequence[float]]) -> dict[str, float]:
        """Return the mean ratio of the error to that of persistence, and the mean coverage."""
        totals = {name: sum(numbers) for name, numbers in per_sample.items()}
        ratios = [
            totals[name.replace("persistence", "error", 1)] / total
            for name, total in totals.items()
            if name.startswith("persistence ") and total
        ]
        errors = {"error_ratio": fmean(ratios)} if ratios else {}
        return errors | {"verified": fmean(per_sample["verified"])}
