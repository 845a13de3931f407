"""The scores of a numeric distribution against targets of which some are censored.

`censoring` is shaped like `y`: 0 for an exact value, 1 if the true value is above `y`, and −1 if
it is below. Censoring must be independent of the true value, given the inputs.
"""

from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from errbar.errors import ErrbarError
from errbar.predictive.base import RandomState, Scores
from errbar.predictive.metrics import COVERAGE_LEVELS

UNDEFINED_SCORES = ("rmse", "crps", "brier")
"""The scores that need every true value, and are NaN if one is censored."""
MIN_PROBABILITY = np.finfo(float).tiny


@runtime_checkable
class NumericDistribution(Protocol):
    """The methods of `RegressionPredictive` that these scores use."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def log_prob(self, y: ArrayLike) -> np.ndarray: ...

    def joint_log_prob(self, y: ArrayLike) -> np.ndarray: ...

    def cdf(self, y: ArrayLike) -> np.ndarray: ...

    def sf(self, y: ArrayLike) -> np.ndarray: ...

    def point_mass(self, y: ArrayLike) -> np.ndarray: ...

    def interval(self, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]: ...


def validate_censoring(censoring: ArrayLike | None, shape: tuple[int, ...]) -> np.ndarray | None:
    """Return `censoring` as int8 codes of the targets' `shape`; None if no value is censored."""
    if censoring is None:
        return None
    codes = np.asarray(censoring)
    if codes.shape != shape and {codes.shape, shape} != {shape[:1], (*shape[:1], 1)}:
        raise ErrbarError(f"censoring must have the shape of y, {shape}, not {codes.shape}.")
    for code in (np.unique(codes) if codes.dtype.kind in "biuf" else codes.ravel()).tolist():
        if not isinstance(code, int | float) or code not in (-1, 0, 1):
            raise ErrbarError(
                "censoring must hold 0 (exact), 1 (the true value is above y) or -1 (it is below), "
                f"not {code!r}."
            )
    return codes.astype(np.int8).reshape(shape) if codes.any() else None


def compute_log_mass(dist: NumericDistribution, y: np.ndarray, mass: np.ndarray) -> np.ndarray:
    """Return the logarithm of `mass`, the probability of a set of values at or next to `y`.

    Where `mass` has underflowed, the log-density at `y` is its logarithm to leading order.
    """
    log_mass = np.log(np.maximum(mass, MIN_PROBABILITY))
    if not (is_underflow := mass < MIN_PROBABILITY).any():
        return log_mass
    return np.where(is_underflow, np.minimum(dist.log_prob(y), log_mass), log_mass)


def compute_censored_log_prob(
    dist: NumericDistribution, y: np.ndarray, censoring: np.ndarray | None
) -> np.ndarray:
    """Return each row's log-likelihood, (rows,), with log sf or log cdf at a censored value.

    A row with a censored value sums the marginal terms of its targets.
    """
    if censoring is None:
        return dist.joint_log_prob(y)
    tails = compute_log_mass(dist, y, np.where(censoring > 0, dist.sf(y), dist.cdf(y)))
    terms = np.where(censoring == 0, dist.log_prob(y), tails)
    if y.ndim == 1:
        return terms
    return np.where(censoring.any(axis=1), terms.sum(axis=1), dist.joint_log_prob(y))


def draw_pit(low: np.ndarray, high: np.ndarray, random_state: RandomState = 0) -> np.ndarray:
    """Return a randomized probability integral transform: uniform between `low` and `high`."""
    # The seed's own stream may have simulated the rows, and would be correlated with them.
    (rng,) = np.random.default_rng(random_state).spawn(1)
    return low + rng.random(np.shape(low)) * (high - low)


def compute_censored_pit(
    dist: NumericDistribution, y: np.ndarray, censoring: np.ndarray, random_state: RandomState = 0
) -> np.ndarray:
    """Return the probability integral transform, drawn uniformly from a censored value's tail.

    It is uniform if `dist` is correct, whatever fraction of `y` is censored.
    """
    cdf = dist.cdf(y)
    low = np.select([censoring > 0, censoring < 0], [cdf, 0], cdf - dist.point_mass(y))
    return draw_pit(low, np.where(censoring > 0, 1, cdf), random_state)


def compute_censored_coverage(
    dist: NumericDistribution, y: np.ndarray, censoring: np.ndarray, level: float = 0.9
) -> float:
    """Return the coverage at `level`; a censored value counts with its conditional probability."""
    lower, upper = dist.interval(level)
    start, stop, cdf = dist.cdf(np.stack([np.nextafter(lower, -np.inf), upper, y]))
    tail_start, tail_stop = np.where(censoring > 0, cdf, 0), np.where(censoring > 0, 1, cdf)
    overlap = np.maximum(np.minimum(stop, tail_stop) - np.maximum(start, tail_start), 0)
    probability = overlap / np.maximum(tail_stop - tail_start, MIN_PROBABILITY)
    return float(np.mean(np.where(censoring == 0, (lower <= y) & (y <= upper), probability)))


def compute_pit_coverage(pit: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return the fraction of `pit` in the central part of (0, 1) of each length in `levels`."""
    return np.searchsorted(np.sort(abs(2 * pit - 1), axis=None), levels) / pit.size


def compute_pit_calibration_error(pit: np.ndarray) -> float:
    """Return the mean |observed − nominal| coverage of `pit` over `COVERAGE_LEVELS`."""
    return float(np.mean(abs(compute_pit_coverage(pit, COVERAGE_LEVELS) - COVERAGE_LEVELS)))


def compute_censored_scores(
    dist: NumericDistribution, y: np.ndarray, censoring: np.ndarray, level: float
) -> Scores:
    """Return the result of `errbar.scores.score` for targets that have a censored value."""
    pit = compute_censored_pit(dist, y, censoring)
    return {
        "rmse": np.nan,
        "nll": float(-compute_censored_log_prob(dist, y, censoring).mean()),
        "crps": np.nan,
        "calibration_error": compute_pit_calibration_error(pit),
        "coverage": compute_censored_coverage(dist, y, censoring, level),
        "brier": np.nan,
    }
