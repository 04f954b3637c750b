"""Scores in full the gates that an index has shortlisted by its estimates."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from orchestrator.gating.kinds.base import GateStack
from orchestrator.gating.routes import TOP_K, Score
from workloads.errors import ExpertGateError

MIN_SHORTLIST = 8
"""The number of gates that are scored first."""
CLEAR_LEAD = 1.1
"""No more are scored if the nearest by its estimate beats all of those by this factor."""
MARGIN = 0.4
"""Otherwise, so is every gate whose estimate is within this of the least, in usual errors."""
MAX_SHORTLIST = 96

TopK = list[list[Score] | ExpertGateError]
"""For each row, its best few gates, best first, or the reason why they cannot be scored."""


def refine(features: Tensor, estimates: TopK, gate_of: Callable[[str], GateStack]) -> TopK:
    """Turn each row's sorted estimates into its best few exact scores."""
    results: TopK = [[] if isinstance(own, list) else own for own in estimates]
    shortlists = {
        row: [task for error, task in own if error <= own[0].error + MARGIN]
        for row, own in enumerate(estimates)
        if isinstance(own, list)
    }

    def score(wanted: Mapping[int, Sequence[str]]) -> None:
        rows_of = defaultdict(list)
        for row, tasks in wanted.items():
            for task in tasks:
                rows_of[task].append(row)
        for task, rows in rows_of.items():
            try:
                errors = gate_of(task).errors(features[rows])[:, 0].tolist()
            except ExpertGateError as error:  # a damaged gate fails only the rows that need it
                for row in rows:
                    results[row] = error.with_traceback(None)
                continue
            for row, value in zip(rows, errors, strict=True):
                if isinstance(own := results[row], list):
                    own.append(Score(value, task))

    first = {
        row: [task for _, task in own[:MIN_SHORTLIST]]
        for row, own in enumerate(estimates)
        if isinstance(own, list)
    }
    score(first)
    score(
        {
            row: shortlists[row][MIN_SHORTLIST:MAX_SHORTLIST]
            for row, (nearest, *_) in first.items()
            if isinstance(own := results[row], list) and not _leads(nearest, own)
        }
    )
    return [sorted(own)[:TOP_K] if isinstance(own, list) else own for own in results]


def _leads(task: str, scores: list[Score]) -> bool:
    best, second, *_ = sorted(scores)
    return best.task == task and second.error > CLEAR_LEAD * best.error
