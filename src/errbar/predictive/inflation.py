"""Out-of-distribution (OOD) inflation: extra epistemic uncertainty for selected rows."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

MAX_LOG_SCALE_STD = 1.645
"""At a fixed mean, a log-normal's 95% quantile is highest at this std and falls beyond it."""


@dataclass(frozen=True, eq=False)
class OodInflation:
    """The inflation of each row. It preserves the mean of a continuous target or a count.

    Attributes:
        variance: Shape (rows,). For regression, the epistemic variance to add, as a fraction of
            the training target's variance. For classes and ordinal levels, the odds with which
            `class_frequencies` replaces the predicted probabilities.
        class_frequencies: Shape (classes,), from the training rows; None (the default) for
            regression.
    """

    variance: np.ndarray
    class_frequencies: np.ndarray | None = None

    @property
    def is_zero(self) -> bool:
        """Whether no row is inflated; False for a traced `variance`, whose values are unknown."""
        return isinstance(self.variance, np.ndarray) and not self.variance.any()

    def take_rows(self, rows: slice | np.ndarray) -> Self:
        """Return the inflation of `rows`: a slice, indices or a mask."""
        return replace(self, variance=self.variance[rows])

    def compute_factor_variance(self, relative_variances: np.ndarray) -> np.ndarray:
        """Return the variance (rows, targets) of a factor of mean one on a positive mean.

        `relative_variances` (targets,) holds the training variance over the squared mean.
        """
        return np.minimum(
            self.variance[:, None] * relative_variances, math.expm1(MAX_LOG_SCALE_STD**2)
        )

    def inflate_log_probs(self, log_probs: np.ndarray) -> np.ndarray:
        """Mix `log_probs`, shaped (rows, 1, classes), with the training frequencies."""
        odds = self.variance[:, None, None]
        with np.errstate(divide="ignore"):
            return np.logaddexp(log_probs, np.log(odds * self.class_frequencies)) - np.log1p(odds)
