"""Chooses, from an index's estimates, the gates to score in full.

Estimates compare gates of one cell well, and those of different cells less so. So where the nearest
gate has no clear lead, one gate of each near cell is tried, and then more of the best cells.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from torch import Tensor

from orchestrator.gating.kinds.base import GateStack
from orchestrator.gating.routes import TOP_K, Estimate, Score
from workloads.errors import ExpertGateError
from workloads.hardware import CPU
from workloads.parallel import map_passes

FIRST = 8
"""The number of gates that are always scored."""
CLEAR_LEAD = 1.1
"""No more are scored if the nearest by its estimate beats the rest of those by this factor."""
MARGIN = 0.4
"""Nor is any whose estimate is further than this from the least, in usual errors."""
PER_CELL = 12
NEAR_CELLS = 16
BEST_CELLS = 3


def shortlist(estimates: Iterable[Estimate]) -> list[Estimate]:
    """Keep, of estimates in rising order, all that `refine` could want."""
    kept: list[Estimate] = []
    counts: Counter[int] = Counter()
    for each in estimates:
        if len(kept) >= FIRST and each.error > kept[0].error + MARGIN:
            break
        if counts[each.cell] < PER_CELL and (each.cell in counts or len(counts) < NEAR_CELLS):
            counts[each.cell] += 1
            kept.append(each)
    return kept


def refine(
    features: Tensor,
    estimates: Mapping[int, Sequence[Estimate]],
    gate_of: Callable[[str], GateStack],
) -> dict[int, list[Score] | ExpertGateError]:
    """Return the best few exact scores for some rows of [batch, width] features."""
    lists = {row: shortlist(own) for row, own in estimates.items()}
    errors: dict[int, dict[str, float]] = {row: {} for row in lists}
    failed: dict[int, ExpertGateError] = {}

    def score_gate(task: str, rows: list[int]) -> None:
        try:
            values = gate_of(task).errors(features[rows])[:, 0].tolist()
        except ExpertGateError as error:  # a damaged gate fails only the rows that need it
            failed.update(dict.fromkeys(rows, error.with_traceback(None)))
            return
        for row, value in zip(rows, values, strict=True):
            errors[row][task] = value

    def score(wanted: Mapping[int, Iterable[Estimate]]) -> None:
        rows_of = defaultdict(list)
        for row, own in wanted.items():
            for task in {each.task for each in own} - errors[row].keys():
                rows_of[task].append(row)
        map_passes(lambda task: score_gate(task, rows_of[task]), list(rows_of), CPU)

    score({row: own[:FIRST] for row, own in lists.items()})
    close = [row for row in lists if row not in failed and not _leads(lists[row][0], errors[row])]
    score({row: _nearest_of_each_cell(lists[row]) for row in close})
    score({row: _of_best_cells(lists[row], errors[row]) for row in close})
    best = {row: sorted(map(Score, own.values(), own))[:TOP_K] for row, own in errors.items()}
    return {**best, **failed}


def _leads(nearest: Estimate, errors: Mapping[str, float]) -> bool:
    bar = CLEAR_LEAD * errors[nearest.task]
    return all(error > bar for task, error in errors.items() if task != nearest.task)


def _nearest_of_each_cell(estimates: Sequence[Estimate]) -> list[Estimate]:
    """And the next nearest of any cell, as many again as were scored first."""
    return [*estimates[: 2 * FIRST], *{each.cell: each for each in reversed(estimates)}.values()]


def _of_best_cells(estimates: Sequence[Estimate], errors: Mapping[str, float]) -> list[Estimate]:
    scored = sorted((errors[each.task], each.cell) for each in estimates if each.task in errors)
    cells = list(dict.fromkeys(cell for _, cell in scored))[:BEST_CELLS]
    return [each for each in estimates if each.cell in cells]
