"""Disentanglement metrics, of [samples, learned] factors against [samples, true] factors."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import mutual_info_score

BINS = 20

Values = NDArray[np.float64]


def worst_correlation(learned: Values, true: Values) -> float:
    """Match true and learned factors one to one, and return the least absolute Pearson's r.

    The matching maximises the total correlation. The result is 0 if too few factors were learned.
    """
    if learned.shape[1] < true.shape[1]:
        return 0.0
    with np.errstate(invalid="ignore"):
        table = np.corrcoef(learned.T, true.T)[: learned.shape[1], learned.shape[1] :]
    table = np.nan_to_num(np.abs(table))
    return float(table[linear_sum_assignment(table, maximize=True)].min())


def mutual_information_gap(learned: Values, true: Values) -> float:
    """Return the mutual information gap, or MIG (Chen et al., 2018), from 0 to 1.

    For each true factor, take the gap in mutual information between the two most informative
    learned factors, and divide it by the true factor's entropy. MIG is the mean of those.
    """
    codes, gaps = list(map(_binned, learned.T)), []
    for factor in map(_binned, true.T):
        *_, second, best = sorted([0, *(mutual_info_score(factor, code) for code in codes)])
        gaps.append((best - second) / (mutual_info_score(factor, factor) or np.inf))
    return float(np.mean(gaps))


def _binned(values: Values) -> NDArray[np.intp]:
    return np.digitize(values, np.histogram_bin_edges(values, BINS)[:-1])
