"""Detection of outliers: isolated values far beyond the rest of a column, such as 99999 in ages."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from errbar.io.quoting import quote_value

logger = logging.getLogger(__name__)

OUTLIER_GAP_RATIO = 10
SENTINEL_GAP_RATIO = 15
"""The gap that separates a value from the rest of its column, in multiples of their range."""
EXTREME_TARGET_RATIO = 0.5
"""A target is extreme beyond this multiple of the other targets' range."""
MIN_INLIER_COUNT = 20
MIN_TAIL_SAMPLE_SIZE = 200
MAX_TARGET_OUTLIER_COUNT = 3  # On each side. More are a mode of the target's distribution.
SCREENING_SAMPLE_SIZE = 256
MAX_LISTED_COUNT = 5
CLIPPING_NOTE = "Training clips such a value to the range of the others"


class ColumnOutliers(NamedTuple):
    """The outliers of one column.

    Attributes:
        name: The column's name.
        rows: Shape (outliers,): row indices.
        values: Shape (outliers,); None for dates and times, whose seconds are not readable.
        inlier_mean: The mean of the other rows; set for a target only.
    """

    name: str
    rows: np.ndarray
    values: np.ndarray | None
    inlier_mean: float = np.nan


def find_outlier_rows(values: np.ndarray, max_count: int | None = None) -> np.ndarray:
    """Return the indices of the outliers: at most `max_count` on each side, by default 1%.

    The inlier range starts as that of all the other values, and absorbs every value within
    `OUTLIER_GAP_RATIO` times its width. That margin grows if the range is much wider than the bulk
    of the values (a heavy tail), and if there are fewer than `MIN_TAIL_SAMPLE_SIZE` values.
    """
    no_rows, observed = np.zeros(0, int), np.ascontiguousarray(values, np.float64)
    if (is_missing := np.isnan(observed)).any():
        observed = observed[~is_missing]
    size = len(observed)
    if size <= MIN_INLIER_COUNT or _is_compact(observed):
        return no_rows
    count = min(max_count or max(size // 100, MAX_TARGET_OUTLIER_COUNT), size // MIN_INLIER_COUNT)
    ordered = np.partition(observed, (count, size // 2, size - count - 1))
    # Ties with the median are excluded, or a sparse column would have a bulk width of 0.
    distances = abs(ordered[count:-count] - ordered[size // 2])
    distances = distances[distances > 0]
    if len(distances) < MIN_INLIER_COUNT:
        return no_rows
    bulk_width = 4 * float(np.quantile(distances, 0.8, overwrite_input=True))
    low, high = float(ordered[count]), float(ordered[-count - 1])
    tails = np.append(ordered[:count], ordered[-count:])
    gap_ratio = OUTLIER_GAP_RATIO * max(MIN_TAIL_SAMPLE_SIZE / len(distances), 1)
    while len(tails):
        margin = gap_ratio * (high - low) * max((high - low) / bulk_width, 1)
        is_near = (tails >= low - margin) & (tails <= high + margin)
        if not is_near.any():
            return np.flatnonzero((values < low) | (values > high))
        low, high = float(tails[is_near].min(initial=low)), float(tails[is_near].max(initial=high))
        tails = tails[~is_near]
    return no_rows


def _is_compact(values: np.ndarray) -> bool:
    """Return whether a subsample's interdecile range rules out outliers, with no full sort."""
    sample = np.sort(values[:: len(values) // SCREENING_SAMPLE_SIZE + 1])
    interdecile_range = float(sample[-1 - len(sample) // 10]) - float(sample[len(sample) // 10])
    return float(values.max()) - float(values.min()) <= OUTLIER_GAP_RATIO * interdecile_range


def find_input_outliers(
    name: str,
    kind: str,
    values: np.ndarray,
    y: np.ndarray | None,
    low: float = np.inf,
    high: float = -np.inf,
) -> tuple[np.ndarray, ColumnOutliers]:
    """Return `values` as float64, and those of their outliers that are outside [`low`, `high`].

    A value is real, and no outlier, if its row's regression target `y` is extreme too. Clipping
    it would attribute that target to the edge of the other rows' range.
    """
    values = np.ascontiguousarray(values, np.float64)
    rows = find_outlier_rows(values)
    rows = rows[(values[rows] < low) | (values[rows] > high)]
    if y is not None and len(rows):
        y = y.reshape(len(y), -1)
        others = np.delete(y, rows, axis=0)
        excess = np.maximum(others.min(axis=0) - y[rows], y[rows] - others.max(axis=0))
        rows = rows[(excess <= EXTREME_TARGET_RATIO * np.ptp(others, axis=0)).all(axis=1)]
    return values, ColumnOutliers(name, rows, values[rows] if kind == "number" else None)


def find_target_outliers(y: np.ndarray, names: Sequence[str]) -> list[ColumnOutliers]:
    """Return the outliers of each column of `y`, shape (rows, targets), that has any."""
    if len(names) != y.shape[1]:
        names = ["y"] if y.shape[1] == 1 else [f"y{index}" for index in range(y.shape[1])]
    return [
        ColumnOutliers(name, rows, column[rows], np.delete(column, rows).mean())
        for name, column in zip(names, y.T, strict=True)
        if len(rows := find_outlier_rows(column, MAX_TARGET_OUTLIER_COUNT))
    ]


def find_sentinel_value(values: np.ndarray, is_target: bool) -> float | None:
    """Return an isolated extreme, such as -9999, that `find_outlier_rows` does not mark.

    A code for missing values may fill any number of rows, whereas outliers are rare.
    """
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    interior = values[(values > low) & (values < high)]
    if len(interior) < MIN_INLIER_COUNT:
        return None
    gap, extreme = max((interior.min() - low, low), (high - interior.max(), high))
    if not 0 < np.ptp(interior) < gap / SENTINEL_GAP_RATIO:
        return None
    outlier_rows = find_outlier_rows(values, MAX_TARGET_OUTLIER_COUNT if is_target else None)
    return None if extreme in values[outlier_rows] else extreme


def mask_inliers(outliers: Sequence[ColumnOutliers], row_count: int) -> np.ndarray:
    """Return shape (row_count,): whether each row has none of `outliers`."""
    return ~np.isin(np.arange(row_count), [row for column in outliers for row in column.rows])


def warn_input_outliers(
    outliers: Sequence[ColumnOutliers], labels: pd.Index, note: str = CLIPPING_NOTE
) -> None:
    """Log the first few `outliers` by their row `labels`, with a `note` on their treatment."""
    cells = [
        f"{'a value' if values is None else format(values[index], 'g')} in {quote_value(name)} "
        f"(row {labels[row]})"
        for name, rows, values, _ in outliers[:MAX_LISTED_COUNT]
        for index, row in enumerate(rows[: max(MAX_LISTED_COUNT // len(outliers), 1)])
    ]
    omitted_count = sum(len(column.rows) for column in outliers) - len(cells)
    if text := ", ".join(cells) + f" and {omitted_count:,} more" * (omitted_count > 0):
        advice = "Correct it, or mark it as missing (NaN, or the command's `na` option)."
        logger.warning("Outlier input(s): %s. %s. %s", text, note, advice)


def warn_target_outliers(outliers: Sequence[ColumnOutliers], labels: pd.Index, policy: str) -> None:
    """Log each outlier, its effect on the mean, and what `policy`, "keep" or "drop", does."""
    advice = (
        'Such rows are kept. If a value is an error, correct it or pass `outliers="drop"`.'
        if policy == "keep"
        else 'Such rows are dropped, as `outliers="drop"` requests.'
    )
    for name, rows, values, inlier_mean in outliers:
        assert values is not None
        cells = (
            f"{value:g} in {quote_value(name)} (row {labels[row]}), which moves the mean by "
            f"{(value - inlier_mean) / len(labels):+.4g}"
            for row, value in zip(rows, values, strict=True)
        )
        message = "Outlier target(s): %s. The mean of the other rows is %.4g. %s"
        logger.warning(message, "; ".join(cells), inlier_mean, advice)
