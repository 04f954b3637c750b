"""Scores in full the gates that an index has shortlisted by its estimates."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from orchestrator.gating.kinds.base import GateStack
from orchestrator.gating.routes import TOP_K, Score
from workloads.errors import ExpertGateError
from workloads.hardware import CPU
from workloads.parallel import map_passes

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
    shortlists = {row: own for row, own in enumerate(estimates) if isinstance(own, list)}
    scores: dict[int, list[Score]] = {row: [] for row in shortlists}
    failed: dict[int, ExpertGateError] = {}

    def score_gate(task: str, rows: list[int]) -> None:
        try:
            errors = gate_of(task).errors(features[rows])[:, 0].tolist()
        except ExpertGateError as error:  # a damaged gate fails only the rows that need it
            failed.update(dict.fromkeys(rows, error.with_traceback(None)))
            return
        for row, value in zip(rows, errors, strict=True):
            scores[row].append(Score(value, task))

    def score(wanted: Mapping[int, Sequence[Score]]) -> None:
        rows_of = defaultdict(list)
        for row, own in wanted.items():
            for _, task in own:
                rows_of[task].append(row)
        map_passes(lambda task: score_gate(task, rows_of[task]), list(rows_of), CPU)

    score({row: own[:MIN_SHORTLIST] for row, own in shortlists.items()})
    score(
        {
            row: [s for s in own[MIN_SHORTLIST:MAX_SHORTLIST] if s.error <= own[0].error + MARGIN]
            for row, own in shortlists.items()
            if row not in failed and not _leads(own[0].task, scores[row])
        }
    )
    results = {row: sorted(own)[:TOP_K] for row, own in scores.items()} | failed
    return [results.get(row, own) for row, own in enumerate(estimates)]


def _leads(task: str, scores: list[Score]) -> bool:
    best, second, *_ = sorted(scores)
    return best.task == task and second.error > CLEAR_LEAD * best.error
