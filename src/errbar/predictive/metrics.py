"""The constants, result types and continuity correction of the scores."""

from typing import NamedTuple

import numpy as np

COVERAGE_LEVELS = np.arange(1, 20) / 20
"""The nominal levels over which the calibration error of a regression is averaged."""
BIN_COUNT = 10


class Reliability(NamedTuple):
    """The non-empty bins of a reliability diagram.

    Attributes:
        confidence: The mean probability of the predicted class, (bins,).
        accuracy: The fraction of correct predictions, (bins,).
        row_count: The number of predictions, (bins,).
    """

    confidence: np.ndarray
    accuracy: np.ndarray
    row_count: np.ndarray


def adjust_thresholds(y: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Move `thresholds` off the discrete values of `y`, whose predicted mass lies on both sides.

    Both have the shape (rows,). For an integer `y` the result is floor(threshold) + 0.5. Otherwise
    a threshold that equals a repeated value moves halfway to the next value; above the maximum, the
    last spacing continues.
    """
    if (y == y.round()).all():
        return np.floor(thresholds) + 0.5
    values, counts = np.unique(y, return_counts=True)
    if len(values) == 1:
        return thresholds
    indices = np.minimum(np.searchsorted(values, thresholds), len(values) - 1)
    spacings = np.diff(values)[np.minimum(indices, len(values) - 2)]
    is_repeated = (values[indices] == thresholds) & (counts[indices] > 1)
    return np.where(is_repeated, thresholds + spacings / 2, thresholds)
