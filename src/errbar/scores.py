"""Scores of a predictive distribution against observed targets, in the targets' units.

Each function takes the distribution `dist` and the targets or labels `y`, shaped (rows,) or
(rows, targets), and averages over the rows.
"""

import numpy as np
from numpy.typing import ArrayLike

from errbar.errors import ErrbarError
from errbar.predictive import censored_scores
from errbar.predictive.base import Predictive
from errbar.predictive.classification import ClassificationPredictive
from errbar.predictive.metrics import BIN_COUNT, Reliability
from errbar.predictive.regression import RegressionPredictive


def score(
    dist: Predictive,
    y: ArrayLike,
    *,
    threshold: ArrayLike | None = None,
    level: float = 0.9,
    censoring: ArrayLike | None = None,
) -> dict[str, float]:
    """Return every score of `dist`, by name.

    Over several targets, `nll` is the joint one and the other scores are averages.

    Args:
        dist: The predictive distribution, of at least one row.
        y: The observed targets, (rows,) or (rows, targets).
        threshold: As in `brier`; the median of `y` by default. Pass the training median.
        level: The nominal level of `coverage`; 0.9 by default.
        censoring: As in `nll`. If a value is censored, `rmse`, `crps` and `brier` are NaN, and it
            counts in `coverage` and `calibration_error` as `dist` distributes it beyond its limit.
    """
    if len(dist) == 0:
        raise ErrbarError("There are no rows to score.")
    if censored := _validate_censored_targets(dist, y, censoring):
        return censored_scores.compute_censored_scores(*censored, level)
    return dist.compute_scores(y, threshold, level)


def rmse(dist: RegressionPredictive, y: ArrayLike) -> float:
    """Return the root mean squared error of `dist.mean` against `y`, averaged over the targets."""
    return float(np.sqrt(dist.compute_mse(y)).mean())


def accuracy(dist: ClassificationPredictive, y: ArrayLike) -> float:
    """Return the fraction of the labels `y` that equal `dist.label`."""
    return float(dist.is_correct(y).mean())


def nll(dist: Predictive, y: ArrayLike, *, censoring: ArrayLike | None = None) -> float:
    """Return the negative log-likelihood of `y` under `dist`, in nats per row.

    Args:
        dist: The predictive distribution.
        y: The observed targets, (rows,) or (rows, targets).
        censoring: Shaped like `y`: 0 for an exact value, 1 if the true value is above `y`, and −1
            if it is below. A censored value scores log `sf` or log `cdf`. Default None: all exact.
    """
    if censored := _validate_censored_targets(dist, y, censoring):
        return float(-censored_scores.compute_censored_log_prob(*censored).mean())
    return dist.compute_nll(y)


def coverage(dist: Predictive, y: ArrayLike, levels: ArrayLike = 0.9) -> np.ndarray:
    """Return the fraction of `y` inside the intervals, or prediction sets, of `dist`.

    The result has the shape of the nominal `levels`; 0.9 by default.
    """
    return dist.compute_coverage(y, levels)


def calibration_error(dist: Predictive, y: ArrayLike) -> float:
    """Return the calibration error of `dist` against `y`.

    For regression it is the mean |observed − nominal| coverage at the levels 5%, 10%, ..., 95%.
    For classification it is the mean |accuracy − confidence| over the bins of `reliability`,
    weighted by their row counts.
    """
    return dist.compute_calibration_error(y)


def reliability(
    dist: ClassificationPredictive, y: ArrayLike, bin_count: int = BIN_COUNT
) -> Reliability:
    """Return the accuracy of `dist` on `y` in `bin_count` equal confidence bins; 10 by default."""
    return dist.compute_reliability(y, bin_count)


def brier(dist: Predictive, y: ArrayLike, threshold: ArrayLike | None = None) -> float:
    """Return the Brier score: of one event, or summed over three or more classes.

    Args:
        dist: The predictive distribution.
        y: The observed targets, (rows,) or (rows, targets).
        threshold: For regression, the event is `y > threshold`. It broadcasts against `y`, and is
            the median of `y` by default. If `y` holds only integers, the event's probability is
            `dist.sf(floor(threshold) + 0.5)`. If `threshold` is another repeated value of `y`, the
            probability is evaluated halfway to the next value.
    """
    return dist.compute_brier_score(y, threshold)


def _validate_censored_targets(
    dist: Predictive, y: ArrayLike, censoring: ArrayLike | None
) -> tuple[censored_scores.NumericDistribution, np.ndarray, np.ndarray] | None:
    """Return `dist`, with `y` and `censoring` in its shape; None if no value is censored."""
    if censoring is None:
        return None
    if not isinstance(dist, censored_scores.NumericDistribution):
        raise ErrbarError("censoring is for regression, not classification.")
    values = np.asarray(y, float)
    values = values[:, 0] if values.shape[1:] == (1,) else values
    if values.shape != dist.shape:
        raise ErrbarError(f"Expected targets shaped {dist.shape}, not {np.shape(y)}.")
    codes = censored_scores.validate_censoring(censoring, values.shape)
    return None if codes is None else (dist, values, codes)
