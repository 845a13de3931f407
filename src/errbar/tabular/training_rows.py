"""Selecting and weighting the rows that a table model learns from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from errbar.errors import ErrbarError
from errbar.io.frames import TableLike, count_rows, get_row_labels, take_rows
from errbar.likelihoods.base import Task
from errbar.predictive.censored_scores import validate_censoring
from errbar.tabular.outliers import find_target_outliers, mask_inliers, warn_target_outliers
from errbar.tabular.targets import as_labels, as_numbers, as_weights

OUTLIER_POLICIES = ("keep", "drop")
WEIGHT_TYPES = ("importance", "frequency")
MIN_ROW_COUNT = 5


class TrainingRows(NamedTuple):
    """Validated rows.

    Attributes:
        X: The inputs, in the user's container.
        y: Shape (rows, targets) for regression; shape (rows,) for classification.
        weight: Shape (rows,); positive.
        indices: Shape (rows,): each row's index in the user's input.
        labels: The row labels that messages show.
        censoring: The codes, shaped like `y`; None (the default) if every value is exact.
    """

    X: TableLike
    y: np.ndarray
    weight: np.ndarray
    indices: np.ndarray
    labels: pd.Index
    censoring: np.ndarray | None = None

    def filter_rows(self, mask: np.ndarray) -> "TrainingRows":
        """Return the rows where `mask` is True, without a copy if that is all of them."""
        if mask.all():
            return self
        rows = np.flatnonzero(mask)
        fields: list[Any] = [None if values is None else values[rows] for values in self[1:]]
        return TrainingRows(take_rows(self.X, rows), *fields)


def validate_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    """Raise unless the parameter `name`'s `value` is one of `choices`."""
    if value not in choices:
        raise ErrbarError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")


def validate_target(y: ArrayLike, row_count: int, task: Task) -> np.ndarray:
    """Return `y` in the shape of `TrainingRows.y`, or raise if a value is missing or infinite."""
    return as_labels(y, row_count) if task == "classification" else as_numbers(y, row_count)


def select_training_rows(
    X: TableLike,
    y: ArrayLike,
    sample_weight: ArrayLike | None,
    task: Task,
    target_names: Sequence[str],
    outliers: str,
    quiet: bool = False,
    censoring: ArrayLike | None = None,
) -> TrainingRows:
    """Return the rows of positive weight, without outlier targets if `outliers` is "drop"."""
    validate_choice("outliers", outliers, OUTLIER_POLICIES)
    y, weight = validate_target(y, count_rows(X), task), as_weights(sample_weight, count_rows(X))
    rows = TrainingRows(
        X, y, weight, np.arange(len(y)), get_row_labels(X), validate_censoring(censoring, y.shape)
    ).filter_rows(weight > 0)
    if task == "regression" and (detected := find_target_outliers(rows.y, target_names)):
        if not quiet:
            warn_target_outliers(detected, rows.labels, outliers)
        if outliers == "drop":
            rows = rows.filter_rows(mask_inliers(detected, len(rows.y)))
    return rows


def compute_weight_sums(weight: np.ndarray) -> tuple[float, float]:
    """Return Σw and Σw²/Σw. Weights divided by the latter sum to their effective sample size."""
    return float(weight.sum()), float(np.average(weight, weights=weight / weight.max()))


def normalize_weights(
    rows: TrainingRows, weight_type: str, mean_weight: float, is_partial: bool
) -> TrainingRows:
    """Return `rows` with the weights that the likelihood uses, given Σw²/Σw as `mean_weight`."""
    if weight_type == "importance":
        return rows._replace(weight=rows.weight / mean_weight)
    # Frequencies that sum to one would leave hardly any rows.
    return rows if is_partial else rows._replace(weight=rows.weight / min(mean_weight, 1))


def combine_weight_sums(
    first: tuple[float, float], second: tuple[float, float]
) -> tuple[float, float]:
    """Return `compute_weight_sums` of two batches together."""
    total = first[0] + second[0]
    return total, first[0] / total * first[1] + second[0] / total * second[1]
