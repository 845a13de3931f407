"""Train/test splits: random, stratified by class, by group, or by time."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from errbar.errors import ErrbarError
from errbar.utils.validation import validate_integer

TEST_FRACTION = 0.2
MIN_ROW_COUNT = 10


class Split(NamedTuple):
    """The row indices of the `train` and `test` partitions, each in increasing order."""

    train: np.ndarray
    test: np.ndarray

    def filter_rows(self, train_mask: np.ndarray, test_mask: np.ndarray) -> "Split":
        """Keep the rows of each partition where its mask is True, unless there are none."""
        pairs = zip(self, (train_mask, test_mask), strict=True)
        return Split(*(rows[mask[rows]] if mask[rows].any() else rows for rows, mask in pairs))


def make_splits(
    row_count: int,
    split_count: int,
    rng: np.random.Generator,
    *,
    test_fraction: float = TEST_FRACTION,
    classes: Any = None,
    groups: Any = None,
    times: Any = None,
) -> list[Split]:
    """Return repeated k-fold splits, or forward-chaining splits if `times` is provided.

    Args:
        row_count: The number of rows.
        split_count: The number of splits. Fewer groups than folds give at most one split each.
        rng: The source of the fold assignments.
        test_fraction: The approximate fraction of the rows in each test partition. Default 0.2.
        classes: Shape (rows,): labels by which to stratify. Default None.
        groups: Shape (rows,): rows with equal values stay in one partition. Default None.
        times: Shape (rows,): numbers or dates. Each split tests on one interval and trains on all
            earlier rows; the last interval ends at the latest row. Default None.
    """
    validate_integer("splits", split_count)
    if row_count < MIN_ROW_COUNT:
        raise ErrbarError(f"Too few rows to split: {row_count}; {MIN_ROW_COUNT} are required.")
    if groups is not None and times is not None:
        raise ErrbarError("Split by group or by time, not by both.")
    if times is not None:
        return _make_time_splits(make_time_ranks(times, row_count), split_count, test_fraction)

    fold_count = max(2, round(1 / test_fraction))
    if groups is not None:
        groups = _validate_column(groups, row_count, "groups").factorize(use_na_sentinel=False)[0]
        if groups.max() < fold_count:  # Repeated folds would understate the standard errors.
            split_count = min(split_count, groups.max() + 1)
    splits: list[Split] = []
    while len(splits) < split_count:
        if groups is not None:
            folds = _assign_group_folds(groups, fold_count, rng)
        elif classes is not None:
            labels = _validate_column(classes, row_count, "classes")
            folds = _assign_class_folds(labels.factorize(use_na_sentinel=False)[0], fold_count, rng)
        else:
            folds = rng.permutation(row_count) % fold_count
        for fold in np.unique(folds[folds >= 0])[: split_count - len(splits)]:
            splits.append(Split(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)))
    return splits


def _validate_column(values: Any, row_count: int, name: str) -> pd.Series:
    if np.shape(values) != (row_count,):
        raise ErrbarError(f"{name} must have one value for each of the {row_count:,} rows.")
    return pd.Series(values)


def _assign_class_folds(codes: np.ndarray, fold_count: int, rng: np.random.Generator) -> np.ndarray:
    """Assign each class's rows round-robin. A singleton gets fold -1, so it is never tested."""
    order = rng.permutation(len(codes))
    order = order[np.bincount(codes)[codes[order]] > 1]
    if not len(order):
        raise ErrbarError("Every class has a single row, so none can be held out.")
    folds = np.full(len(codes), -1)
    folds[order[np.argsort(codes[order], kind="stable")]] = np.arange(len(order)) % fold_count
    return folds


def _assign_group_folds(codes: np.ndarray, fold_count: int, rng: np.random.Generator) -> np.ndarray:
    """Assign each group greedily to the smallest fold."""
    sizes = np.bincount(codes)
    if len(sizes) < 2:
        raise ErrbarError("All rows are in one group, so no group can be held out.")
    # Decreasing size balances the folds; the jitter makes each repetition different.
    order = np.argsort(-sizes * rng.uniform(0.5, 1.5, len(sizes)))
    group_folds, fold_sizes = np.empty(len(sizes), int), [0] * fold_count
    for group, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        group_folds[group] = fold = fold_sizes.index(min(fold_sizes))
        fold_sizes[fold] += size
    # Without the permutation, a single split would always test on the largest group.
    return rng.permutation(fold_count)[group_folds][codes]


def make_time_ranks(values: Any, row_count: int) -> np.ndarray:
    """Return the rank of each of `values`, numbers or dates, among the distinct times."""
    times = _validate_column(values, row_count, "times")
    if missing_count := int(times.isna().sum()):
        raise ErrbarError(f"Cannot split by time: {missing_count:,} of the rows have no time.")
    if times.dtype.kind not in "iufmM":
        try:
            times = pd.to_datetime(times, format="ISO8601", utc=True)
        except (ValueError, TypeError):
            raise ErrbarError("Cannot split by time: times must be numbers or dates.") from None
    return pd.factorize(times, sort=True)[0]


def _make_time_splits(ranks: np.ndarray, count: int, test_fraction: float) -> list[Split]:
    """Return `count` splits whose consecutive test intervals cover at most half of the rows."""
    earlier_counts = np.cumsum(np.bincount(ranks))[:-1]
    splits, stop = [], len(earlier_counts) + 1
    if stop <= count:
        reason = f"{count + 1} different times are required, and there are {stop}"
        raise ErrbarError(f"Cannot make {count} splits by time: {reason}.")
    test_size = min(test_fraction, 0.5 / count) * len(ranks)
    for index in reversed(range(count)):
        # Rows of equal time stay together, and each earlier split retains a time to test on.
        train_size = len(ranks) - (count - index) * test_size
        start = int(np.clip(np.abs(earlier_counts - train_size).argmin() + 1, index + 1, stop - 1))
        is_test = (start <= ranks) & (ranks < stop)
        splits.append(Split(np.flatnonzero(ranks < start), np.flatnonzero(is_test)))
        stop = start
    return splits[::-1]
