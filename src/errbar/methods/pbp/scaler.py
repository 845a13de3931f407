"""Standardization of the rows that a `partial_fit` sequence has accumulated."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from errbar.core.data import ArrayData
from errbar.serialization.registry import stored

MIN_STD = 1e-4
"""A column with a smaller standard deviation is treated as constant and is not scaled."""


@stored("pbp-scaler")
@dataclass(frozen=True, eq=False)
class Scaler:
    """The means and scales of the inputs and the targets."""

    x_mean: np.ndarray
    x_scale: np.ndarray
    y_mean: np.ndarray
    y_scale: np.ndarray

    @classmethod
    def fit(cls, rows: ArrayData) -> Scaler:
        """Return the scaler of `rows`. No input is scaled up: a rare indicator keeps its size."""
        (x_mean, x_std), (y_mean, y_std) = compute_moments(rows.x), compute_moments(rows.y)
        return cls(x_mean, np.maximum(x_std, 1.0), y_mean, np.where(y_std > MIN_STD, y_std, 1.0))

    def transform_rows(self, rows: ArrayData) -> ArrayData:
        x, y = (rows.x - self.x_mean) / self.x_scale, (rows.y - self.y_mean) / self.y_scale
        return ArrayData.from_arrays(x, y, rows.weight, rows.x.dtype)

    def fold_inputs(self, layer: np.ndarray, *, is_variance: bool) -> None:
        """Rewrite the first `layer`'s weights, or their variances, for unscaled inputs in place."""
        power = 2 if is_variance else 1
        layer[:, :-1] /= self.x_scale**power
        layer[:, -1] += layer[:, :-1] @ (-self.x_mean) ** power

    def fold_targets(self, layer: np.ndarray, *, is_variance: bool) -> None:
        """Rewrite the last `layer`'s weights, or their variances, for unscaled targets in place."""
        layer *= self.y_scale[:, None] ** (2 if is_variance else 1)
        if not is_variance:
            layer[:, -1] += self.y_mean


def compute_moments(values: np.ndarray) -> np.ndarray:
    """Return the mean and the standard deviation of each column, shaped (2, columns)."""
    return np.stack([values.mean(axis=0), values.std(axis=0)])
