"""How well [samples, learned] factors match the [samples, true] ones."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import mutual_info_score

BINS = 20

Values = NDArray[np.float64]


def worst_correlation(learned: Values, true: Values) -> float:
    """The least |Pearson's r| of a true factor, once each is matched with one learned factor."""
    if learned.shape[1] < true.shape[1]:
        return 0.0
    with np.errstate(invalid="ignore"):
        table = np.corrcoef(learned.T, true.T)[: learned.shape[1], learned.shape[1] :]
    table = np.nan_to_num(np.abs(table))
    return float(table[linear_sum_assignment(table, maximize=True)].min())


def mutual_information_gap(learned: Values, true: Values) -> float:
    """MIG (Chen et al., 2018): how much more the best factor tells than the next, over entropy."""
    codes, gaps = list(map(_binned, learned.T)), []
    for factor in map(_binned, true.T):
        *_, second, best = sorted([0, *(mutual_info_score(factor, code) for code in codes)])
        gaps.append((best - second) / (mutual_info_score(factor, factor) or np.inf))
    return float(np.mean(gaps))


def _binned(values: Values) -> NDArray[np.intp]:
    return np.digitize(values, np.histogram_bin_edges(values, BINS)[:-1])
