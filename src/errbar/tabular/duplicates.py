"""Detection of duplicate rows, which a model would fit as noise-free replicates."""

import logging
from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd

from errbar.io.frames import TableLike
from errbar.io.quoting import quote_values
from errbar.tabular.encoding import Encoding
from errbar.tabular.training_rows import TrainingRows

logger = logging.getLogger(__name__)

MIN_DISTINCT_ROW_COUNT = 5
MIN_CONTINUOUS_VALUE_COUNT = 20
MIN_EXPECTED_DISAGREEMENT_COUNT = 5
MIN_MEAN_COPY_COUNT = 1.4
"""With fewer copies of the average row, a discrete target keeps its frequencies."""
MIN_POINT_MASS_FRACTION = 0.1
MAX_CHANCE_TIE_PROBABILITY = 0.05
MAX_DISTINCT_COPY_COUNTS = 3


def find_duplicate_rows(
    X: TableLike, y: np.ndarray, get_encoding: Callable[[], Encoding]
) -> np.ndarray:
    """Return a mask of the rows that repeat an earlier row in every input and `y`, beyond chance.

    `y` has shape (rows, targets). `get_encoding` tells which columns of `X` are inputs, and is
    called only if `y` has ties. A repeated row is a copy if its inputs would not repeat by chance,
    or if its target would not.
    """
    is_duplicate = np.zeros(len(y), bool)
    target_ids = _compute_row_ids(y.T, len(y))
    if target_ids.max() + 1 == len(y):
        return is_duplicate
    parsed = get_encoding().parse_table(X)
    input_ids = _compute_row_ids([*parsed.values, *parsed.codes], len(y))
    row_ids = pd.factorize(input_ids * len(y) + target_ids)[0]
    _, first_rows, copy_counts = np.unique(row_ids, return_index=True, return_counts=True)
    if not MIN_DISTINCT_ROW_COUNT <= len(first_rows) < len(y):
        return is_duplicate
    input_ids, target_ids = input_ids[first_rows], target_ids[first_rows]
    is_copy = _find_unreplicated_inputs(parsed.values, input_ids, target_ids, copy_counts)
    for values in y[first_rows].T:
        is_copy |= _find_continuous_targets(values, input_ids, copy_counts)
    if not is_copy.any():
        return is_duplicate
    # If the whole table was copied, so was its point mass, which must keep its relative frequency.
    table_copy_count = round(copy_counts[is_copy].mean())
    retained_counts = np.where(is_copy, 1, np.ceil(copy_counts / table_copy_count))
    return pd.Series(row_ids).groupby(row_ids).cumcount().to_numpy() >= retained_counts[row_ids]


def drop_duplicate_rows(
    rows: TrainingRows, weight_type: str, get_encoding: Callable[[], Encoding], quiet: bool = False
) -> TrainingRows:
    """Return `rows` without those that `find_duplicate_rows` marks; warn unless `quiet`.

    Only regression with `weight_type="importance"` drops rows.
    """
    if rows.y.ndim == 1 or weight_type != "importance":  # Class labels have one dimension.
        return rows
    is_duplicate = find_duplicate_rows(rows.X, rows.y, get_encoding)
    if is_duplicate.any() and not quiet:
        logger.warning(
            f"{is_duplicate.sum():,} row(s) repeat an earlier row in every input and in the "
            f"target, and are counted once: {quote_values(rows.labels[is_duplicate])}. "
            'If they are separate observations, pass `weight_type="frequency"`.'
        )
    return rows.filter_rows(~is_duplicate)


def _compute_row_ids(columns: Iterable[np.ndarray], row_count: int) -> np.ndarray:
    """Return consecutive integers that are equal for rows that are equal in all `columns`."""
    ids = np.zeros(row_count, np.int64)
    for values in columns:
        ids = pd.factorize(ids * row_count + pd.factorize(values, use_na_sentinel=False)[0])[0]
        if ids.max() + 1 == row_count:
            break
    return ids


def _find_unreplicated_inputs(
    numeric_columns: Iterable[np.ndarray],
    input_ids: np.ndarray,
    target_ids: np.ndarray,
    copy_counts: np.ndarray,
) -> np.ndarray:
    """Return whether each distinct row has inputs that repeat only because the row was copied.

    Independent rows with equal inputs would often differ in the target. The table is judged as a
    whole: it has a continuous input, many copies, and under a fifth of the expected disagreements.
    """
    target_counts, row_counts = np.bincount(input_ids), np.bincount(input_ids, copy_counts)
    frequencies = np.bincount(target_ids) / len(target_ids)
    expected_count = float(np.sum(row_counts > 1) * (1 - frequencies @ frequencies))
    min_value_count = min(MIN_CONTINUOUS_VALUE_COUNT, len(target_counts))
    has_continuous_input = any(len(pd.unique(each)) >= min_value_count for each in numeric_columns)
    actual_count = int(np.sum(target_counts > 1))
    is_unlikely = expected_count >= max(MIN_EXPECTED_DISAGREEMENT_COUNT, 5 * actual_count)
    is_widespread = copy_counts.mean() >= MIN_MEAN_COPY_COUNT
    is_copied_table = has_continuous_input and is_unlikely and is_widespread
    return (target_counts[input_ids] == 1) & is_copied_table


def _find_continuous_targets(
    y: np.ndarray, input_ids: np.ndarray, copy_counts: np.ndarray
) -> np.ndarray:
    """Return whether each distinct row has a target `y` that would not repeat by chance."""
    values, value_ids, input_counts = np.unique(y, return_inverse=True, return_counts=True)
    if len(values) < MIN_DISTINCT_ROW_COUNT:
        return np.zeros(len(y), bool)
    # A point mass is zero, or else a limit or a frequent value that different inputs share.
    is_frequent = np.bincount(value_ids, copy_counts) >= MIN_POINT_MASS_FRACTION * copy_counts.sum()
    is_limit = np.isin(values, values[[0, -1]])
    is_point_mass = (values == 0) | (is_limit & (input_counts > 1))
    is_point_mass = (is_point_mass | (is_frequent & (input_counts > 2)))[value_ids]

    # The distinct targets at one input occupy this fraction of the rounding grid between them.
    replicates = pd.Series(y).groupby(input_ids)
    span = (replicates.transform("max") - replicates.transform("min")).to_numpy()
    occupied = (replicates.transform("size").to_numpy() - 1) * np.diff(values).min()
    is_continuous = ~is_point_mass & (occupied <= MAX_CHANCE_TIE_PROBABILITY * span)

    # A discrete target shares values between inputs, or has many unequal frequencies at one input.
    shared_count = np.sum(~is_point_mass & (input_counts[value_ids] > 1))
    is_discrete = shared_count > MAX_CHANCE_TIE_PROBABILITY * np.sum(~is_point_mass)
    is_discrete |= len(set(copy_counts[is_continuous & (span > 0)])) > MAX_DISTINCT_COPY_COUNTS
    return is_continuous & ~is_discrete
