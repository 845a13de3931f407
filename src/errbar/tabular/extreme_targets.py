"""The extreme targets and power-law tails that get a mixture component of their own."""

from collections.abc import Callable

import numpy as np

from errbar.predictive.families.outliers import OutlierComponent
from errbar.predictive.regression import RegressionPredictive
from errbar.predictive.transform import Bound
from errbar.tabular.bound_selection import select_warp

MIN_INLIER_COUNT = 20
MAX_FRACTION, MIN_MAX_COUNT = 0.02, 3
"""On each side, at most this fraction of the rows, or this count if it is larger, is extreme."""
MIN_GAP_RATIO = 0.5
"""The gap to the other values, relative to their range."""
MIN_GAP_STDS = 2.5
"""The gap in standard deviations of the other values, on a log scale if they are skewed."""
MIN_GAP_SPACINGS = 5
"""The gap relative to the smallest spacing between values, which matters if they are discrete."""
MIN_TAIL_ROW_COUNT, MAX_PREDICTED_ROW_COUNT = 100, 2000
MIN_LOG_SKEWNESS = 1.0
"""The logarithm of a Pareto variable has the skewness 2, and that of a log-normal one 0."""
MIN_TAIL_INDEX = 1.2
"""Above 1, so that the mean is finite."""
TAIL_EDGES = 2.0 ** np.arange(7)
"""The cells of a power-law tail, in multiples of the largest target. The last one is unbounded."""


def find_extreme_values(y: np.ndarray) -> np.ndarray:
    """Return the mask of the values of `y` (rows,) that a wide gap separates from all others."""
    values = np.sort(y)
    count = min(max(int(MAX_FRACTION * len(y)), MIN_MAX_COUNT), (len(y) - MIN_INLIER_COUNT) // 2)
    is_extreme = np.zeros(len(y), bool)
    for sign in (1, -1) if count > 0 else ():
        ordered = sign * values[::sign]
        gaps = np.diff(ordered[-count - 1 :])
        is_wide = gaps > MIN_GAP_RATIO * (ordered[-count - 1 : -1] - ordered[count])
        for stop in len(y) - count + np.flatnonzero(is_wide):
            if _is_separated(sign * ordered[count:stop], sign * ordered[stop]):
                is_extreme |= sign * y >= ordered[stop]
                break
    return is_extreme


def build_outlier_component(
    y: np.ndarray, is_extreme: np.ndarray, weight: np.ndarray, is_discrete: bool
) -> OutlierComponent:
    """Return the component for the cells of `y` (rows, targets) under the mask `is_extreme`."""
    rows = is_extreme.any(axis=1)
    probabilities = is_extreme[rows] * (weight[rows] / weight.sum())[:, None]
    return OutlierComponent(np.where(is_extreme, y, 0.0)[rows], probabilities, is_discrete)


def fit_power_law_tail(
    y: np.ndarray, predict_rows: Callable[[np.ndarray], RegressionPredictive]
) -> OutlierComponent | None:
    """Return the probability beyond the largest of `y` (rows,) that a fit misses.

    `predict_rows` returns the fit's distribution of the rows under a mask.
    A mixture of Gaussians cannot extrapolate a power law. The result is None unless the noise is
    skewed even on a log scale. The tail index is Hill's (1975) estimate.
    """
    if len(y) < MIN_TAIL_ROW_COUNT or y.min() <= 0 or y.max() < 10 * np.median(y):
        return None
    logs, mask = np.log(y), np.arange(len(y)) % (len(y) // MAX_PREDICTED_ROW_COUNT + 1) == 0
    dist = predict_rows(mask)
    residuals = logs[mask] - np.log(np.maximum(dist.quantile(0.5), y.min()))
    centered = residuals - residuals.mean()
    if (
        centered.var() < logs.var() / 2
        or np.mean(centered**3) < MIN_LOG_SKEWNESS * centered.std() ** 3
    ):
        return None
    tail = np.sort(logs)[-int(2 * np.sqrt(len(y))) - 1 :]
    index = max(1 / max(np.mean(tail[1:] - tail[0]), 1e-3), MIN_TAIL_INDEX)
    edges = y.max() * TAIL_EDGES
    survival = (len(tail) - 1) / len(y) * np.exp(index * (tail[0] - np.log(edges)))
    missed = survival - dist.sf(edges[:, None] + 0 * y[mask]).mean(axis=1)
    probabilities = np.maximum(-np.diff(missed, append=0), 0)
    return (
        OutlierComponent(1.4 * edges[:, None], probabilities[:, None], False)
        if probabilities.any()
        else None
    )


def _is_separated(others: np.ndarray, value: float) -> bool:
    """Return whether `value` is far from `others` for their spacing and their variability."""
    distinct, counts = np.unique(others, return_counts=True)
    if (
        len(distinct) < 2
        or abs(distinct - value).min() < MIN_GAP_SPACINGS * np.diff(distinct).min()
    ):
        return False
    # A point mass, such as the zeros of a claim cost, says nothing of the others' variability.
    if counts.max() > len(others) / 2:
        others = others[others != distinct[counts.argmax()]]
        if len(others) < MIN_INLIER_COUNT and len(distinct) > 5:
            return False
    positive = others[others > 0]
    if (
        value > 0
        and distinct[0] >= 0
        and select_warp(positive[:, None][:, :0], positive, Bound(0, 1, 0.0))
    ):
        others, value = np.log(positive), np.log(value)
    gap = abs(others - value).min()
    return bool(np.std((others - others[0]) / gap) < 1 / MIN_GAP_STDS) if gap > 0 else False
