"""The controllable factors workload."""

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
from workloads.factors.expert import FactorsExpert
from workloads.factors.gridworld import write_demo
from workloads.factors.logs import TRUE_FACTOR, read_queries, read_transitions
from workloads.factors.metrics import mutual_information_gap, worst_correlation
from workloads.factors.queries import Query, to_query
from workloads.factors.states import MAX_SIDE, MAX_VALUES, gate_features
from workloads.factors.training import FactorOptions, train
from workloads.pictures import decode_png, encode_png, to_uint8
from workloads.reading.files import files_of
from workloads.reading.images import decoded_size, is_image
from workloads.reading.objects import is_json
from workloads.reading.tables import is_table
from workloads.settings import GateSettings
from workloads.standalone import Standalone

INPUTS = "Give a state's image, a query in a .json file, or a table with a state column."


class Factors(Standalone):
    """Learns an environment's controllable factors from a log of transitions."""

    answer_key = "factors"
    uses_gpu = False
    options = FactorOptions
    gates = GateSettings(kind="gaussian", rank=MAX_VALUES, known_quantile=0.99, lwf_threshold=0.5)

    @staticmethod
    def demo(folder: Path) -> Demo:
        """Write logs of three grid worlds."""
        return write_demo(folder)

    @staticmethod
    def survey(data: Data, advance: Advance) -> Survey:
        """Read and check every training transition."""
        return survey(data, advance)

    def cache(self, data: Data, folder: Path, advance: Advance, mapper: Mapper) -> GateData:
        """Cache the transitions, and return the gate's training data."""
        return write_cache(data, folder, advance)

    def train(self, folder: Path, plan: Plan, trainer: Trainer) -> Trained:
        """Train an expert on the cached transitions."""
        return train(folder, plan, trainer)

    @staticmethod
    def inputs(data: Data) -> Iterator[Sample]:
        """Yield a query for each table row, JSON file or image, or for one object in memory."""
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
        """Yield a query for each test transition. Its truth is (transition, canonical action)."""
        for row in read_transitions(data, "test"):
            query = partial(Query, row.state, [row.action], row.next_state)
            yield Sample(row.place, query, (row, details["same_as"].get(row.action, row.action)))

    def prepare(self, loaded: Any) -> Query:
        """Parse one query."""
        return to_query(loaded)

    def decoded_size(self, content: bytes) -> int:
        """Estimate the memory that decoding takes, from the header if the upload is an image."""
        return decoded_size(content, MAX_SIDE) or super().decoded_size(content)

    def encode(self, prepared: Sequence[Query]) -> Encoding:
        """Compute the gate features of each query's state. The experts get the queries."""
        return Encoding(torch.stack([gate_features(query.state) for query in prepared]), prepared)

    def expert(self, saved: SavedExpert) -> FactorsExpert:
        """Load an expert for inference."""
        return FactorsExpert(saved)

    def picture(self, prepared: Query) -> bytes | None:
        """Encode the state as a PNG, if it is an image."""
        return encode_png(to_uint8(prepared.state)) if prepared.state.dim() > 1 else None

    @staticmethod
    def illustrate(load: Callable[[], SavedExpert], examples: Sequence[Outcome]) -> list[Figure]:
        """Draw the latent traversals."""
        saved = load()
        raised_by = ", ".join(saved.details["factors"])
        caption = f"Each row raises one factor, as these actions do: {raised_by}."
        return [Figure(caption, FactorsExpert(saved).traversals())]

    def measure(self, outcome: Outcome) -> dict[str, float]:
        """Record the factors and, unless the action was blocked, the errors of the answer.

        An expert cannot foresee that an action will be blocked.
        """
        (row, action), answer = outcome.truth, outcome.answer
        metrics: dict[str, float] = {
            f"learned {at}": value for at, value in enumerate(outcome.oracle["factors"])
        }
        if not row.state.equal(row.next_state):
            predicted = row.state if "error" in answer else _state_after(answer)
            metrics["correct"] = outcome.right_task and answer["actions"] == {action: 1}
            metrics["squared_error"] = float((predicted - row.next_state).square().sum())
            metrics["copy_error"] = float((row.state - row.next_state).square().sum())
        return {**metrics, **row.factors}

    def summarise(self, per_sample: Mapping[str, Sequence[float]]) -> dict[str, float]:
        """Return the action accuracy, the error ratio and, given true factors, disentanglement."""
        metrics = {}
        if "correct" in per_sample:
            metrics["action_accuracy"] = fmean(per_sample["correct"])
            metrics["error_ratio"] = sum(per_sample["squared_error"]) / sum(
                per_sample["copy_error"]
            )
        learned = [values for name, values in per_sample.items() if name.startswith("learned ")]
        true = [values for name, values in per_sample.items() if TRUE_FACTOR.match(name)]
        if true and all(len(values) == len(learned[0]) > 1 for values in true):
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
    return decode_png(answer["pictures"]["after"]) / 255
