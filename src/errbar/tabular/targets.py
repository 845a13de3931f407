"""The targets of a table model, and validation of the targets and weights that users pass."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from errbar.errors import ErrbarError
from errbar.likelihoods.base import Likelihood, Task
from errbar.predictive.transform import TargetTransform
from errbar.serialization.registry import stored
from errbar.utils.limits import check_limit

MAX_WEIGHT = 1e12  # Squared gradients must fit in float32.
MAX_ENCODED_VALUE = 1e30
"""Training targets are clipped to this magnitude, which float32 holds."""


@stored("regression-targets")
@dataclass(frozen=True, eq=False)
class RegressionTargets:
    """One or more numeric targets.

    Attributes:
        names: The column names; empty for an array.
        transform: The conversion to and from the network's units.
        median: Shape (targets,): the training median, which is the Brier score's threshold.
        is_integer: Shape (targets,): whether every training value was an integer.
        low: Shape (targets,): the training minimum; −∞ by default.
        high: Shape (targets,): the training maximum; ∞ by default.
    """

    task: ClassVar[Task] = "regression"
    classes = frequencies = None

    names: tuple[str, ...]
    transform: TargetTransform
    median: np.ndarray
    is_integer: np.ndarray = field(default_factory=lambda: np.zeros(1, bool))
    low: np.ndarray = field(default_factory=lambda: np.full(1, -np.inf))
    high: np.ndarray = field(default_factory=lambda: np.full(1, np.inf))

    @classmethod
    def fit(
        cls, names: tuple[str, ...], y: np.ndarray, transform: TargetTransform
    ) -> RegressionTargets:
        """Summarize the training targets `y` (rows, targets)."""
        is_integer = (y == y.round()).all(axis=0)
        return cls(names, transform, np.median(y, axis=0), is_integer, y.min(axis=0), y.max(axis=0))

    def get_exceedance_boundary(self, value: float) -> np.ndarray:
        """Return where y > `value` starts; an integer's density lies on both sides of it."""
        return np.where(self.is_integer, np.floor(value) + 0.5, value)

    def encode_values(
        self,
        y: np.ndarray,
        likelihood: Likelihood,
        censoring: np.ndarray | None = None,
        exposure: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return the training targets of `likelihood`: `y` transformed, and any further columns."""
        if y.shape[1] != len(self.median):
            raise ErrbarError(f"y has {y.shape[1]} columns, but the model has {len(self.median)}.")
        likelihood.validate_targets(y)
        columns = [self.transform.standardize(y).clip(-MAX_ENCODED_VALUE, MAX_ENCODED_VALUE)]
        if likelihood.standardizes_targets:
            is_outside = bool(self.transform.bounds) & (abs(columns[0]) == MAX_ENCODED_VALUE)
            for value in y[is_outside][:1]:
                raise ErrbarError(f"The target {value:g} is outside the bounds of the model.")
            if not likelihood.has_identity_link:  # A point mass holds the values beyond its bound.
                codes = self.transform.find_atoms(y)
                censoring = codes if censoring is None else np.where(censoring, censoring, codes)
        columns += [] if censoring is None else [censoring]
        return np.hstack(columns + ([] if exposure is None else [np.log(exposure)[:, None]]))


@stored("class-targets")
@dataclass(frozen=True, eq=False)
class ClassTargets:
    """One column of class labels.

    Attributes:
        names: The column's name; empty for an array.
        classes: Shape (classes,), in the order of the network's outputs.
        frequencies: Shape (classes,): the weighted fraction of the training rows in each class.
    """

    task: ClassVar[Task] = "classification"
    transform = median = None

    names: tuple[str, ...]
    classes: np.ndarray
    frequencies: np.ndarray

    @classmethod
    def fit(
        cls, names: tuple[str, ...], y: np.ndarray, weight: np.ndarray, classes: np.ndarray
    ) -> ClassTargets:
        """`classes` are distinct, and include the labels of `y`."""
        check_limit("classes", len(classes), "the target")
        if len(classes) < 2:
            raise ErrbarError("The target has only one class; at least two classes are needed.")
        return cls(names, classes, np.zeros(len(classes))).update_frequencies(y, weight, 1.0)

    def update_frequencies(
        self, y: np.ndarray, weight: np.ndarray, fraction: float
    ) -> ClassTargets:
        """Average in the frequencies of `y`, whose rows have `fraction` of the total weight."""
        new = np.bincount(self.encode_values(y), weight, len(self.classes)) / weight.sum()
        return replace(self, frequencies=self.frequencies + fraction * (new - self.frequencies))

    def encode_values(self, y: np.ndarray) -> np.ndarray:
        indices = pd.Index(self.classes, dtype=object).get_indexer(pd.Index(y, dtype=object))
        for label in y[indices < 0][:1].tolist():
            raise ErrbarError(f"The label {label!r} is not one of the model's classes.")
        return indices


def get_target_names(y: Any) -> tuple[str, ...]:
    """Return the names of a frame's columns or of a series; none for an array."""
    names = getattr(y, "columns", [getattr(y, "name", None)])
    return tuple(str(name) for name in names if name is not None and name != "")


def as_numbers(y: Any, row_count: int, subject: str = "The target") -> np.ndarray:
    """Return `y` as finite floats (row_count, columns). Errors start with `subject`."""
    values = _to_columns(y, row_count, subject)
    if values.dtype.kind not in "biufOUS":
        raise ErrbarError(f"{subject} must hold real numbers, not {values.dtype}.")
    try:
        numbers = np.array(values, float, order="C")
    except (TypeError, ValueError) as error:
        raise ErrbarError(f"{subject} must hold numbers: {error}.") from None
    _reject_rows(np.isinf(numbers), y, f"{subject} is infinite")
    return numbers


def as_labels(y: Any, row_count: int) -> np.ndarray:
    """Return `y` as labels (row_count,), none of them missing."""
    labels = _to_columns(y, row_count, "The target")
    if labels.shape[1] > 1:
        raise ErrbarError(f"Classes need one target column, not {labels.shape[1]}.")
    return labels[:, 0]


def as_weights(sample_weight: Any, row_count: int) -> np.ndarray:
    """Return weights (row_count,) that are non-negative and not all zero; ones for None."""
    if sample_weight is None:
        return np.ones(row_count)
    provided = np.full(row_count, sample_weight) if np.isscalar(sample_weight) else sample_weight
    weight = as_numbers(provided, row_count, "sample_weight")
    if weight.shape[1] > 1:
        raise ErrbarError(f"sample_weight must have one number for each row, not {weight.shape}.")
    _reject_rows(weight < 0, provided, "sample_weight is negative")
    _reject_rows(weight > MAX_WEIGHT, provided, f"sample_weight is above {MAX_WEIGHT:g}")
    if not weight.any():
        raise ErrbarError("Every sample_weight is zero; at least one weight must be positive.")
    return weight[:, 0]


def _to_columns(y: Any, row_count: int, subject: str) -> np.ndarray:
    try:
        values = np.asarray(y)
    except ValueError:
        raise ErrbarError(f"{subject} has rows of different lengths.") from None
    if values.ndim not in (1, 2) or len(values) != row_count or 0 in values.shape[1:]:
        raise ErrbarError(f"{subject} has the shape {values.shape}, but X has {row_count:,} rows.")
    values = values[:, None] if values.ndim == 1 else values
    missing = pd.isna(values)
    if isinstance(y, np.ma.MaskedArray):
        missing |= np.ma.getmaskarray(y).reshape(values.shape)
    _reject_rows(missing, y, f"{subject} is missing (NaN)")
    return values


def _reject_rows(is_invalid: np.ndarray, y: Any, message: str) -> None:
    rows = np.flatnonzero(is_invalid.any(axis=1))
    if len(rows):
        first = y.index[rows[0]] if isinstance(y, pd.Series | pd.DataFrame) else rows[0]
        suffix = f" and {len(rows) - 1:,} more" if len(rows) > 1 else ""
        raise ErrbarError(f"{message} in row {first}{suffix}.")
