"""Selection of the bounds of a continuous target, and of how it approaches them."""

import math
from statistics import NormalDist

import numpy as np

from errbar.core.data import ArrayData
from errbar.methods.auto.gaussian_process import optimize_process
from errbar.predictive.censoring import evaluate_censored_gaussian
from errbar.predictive.transform import Bound
from errbar.tabular.standardization import compute_mean_and_std
from errbar.training.tobit import fit_tobit

MAX_PILOT_ROW_COUNT, MAX_PILOT_COLUMN_COUNT = 5000, 200
MAX_PROCESS_ROW_COUNT, MAX_PROCESS_COLUMN_COUNT = 200, 32
"""Up to this size, a Gaussian process must also prefer the warp."""
KNOT_PROBABILITIES = np.array([0.1, 0.25, 0.5, 0.75, 0.9, 0.97, 1.0])
MIN_LINEAR_ROW_COUNT = 10
"""The rows beyond the knot, so that the mean follows the observed tail and not an exponential."""
MIN_WARP_GAIN = 0.1
"""In nats per exact row. The network's noise model absorbs a smaller departure from a Gaussian."""
MIN_EXPECTED_NEGATIVE_COUNT = 3.0
"""With this many negative values expected, their absence has a probability of 5% by chance."""


class LinearPilot:
    """Least squares on the columns of `x` that covary most with the ranks of `y` (rows,).

    It compares models of the target at a negligible cost. Large tables are subsampled. With the
    censoring `codes` of `y`, `score_bound` fits a Tobit model.
    """

    def __init__(self, x: np.ndarray, y: np.ndarray, codes: np.ndarray | None = None) -> None:
        stride = math.ceil(len(y) / MAX_PILOT_ROW_COUNT)
        x, self.y = x[::stride].astype(float), y[::stride]
        self._codes = None if codes is None else codes[::stride].astype(float)
        x = x - x.mean(axis=0)
        count = min(len(x) // 10, MAX_PILOT_COLUMN_COUNT)
        x = x[:, np.argsort(-abs(self.y.argsort().argsort() @ x))[:count]]
        eigenvalues, eigenvectors = np.linalg.eigh(x.T @ x)
        is_retained = eigenvalues > 1e-10 * eigenvalues.max(initial=0)
        self._basis = x @ (eigenvectors[:, is_retained] / np.sqrt(eigenvalues[is_retained]))

    def compute_residual_std(self, values: np.ndarray) -> float:
        """Return the residual standard deviation of `values`, a function of `self.y`."""
        extent = np.ptp(values) or 1.0  # Squares of the raw values could overflow.
        residuals = self._compute_residuals(values / extent)
        degrees = max(len(values) - self._basis.shape[1] - 1, 1)
        return float(extent * max(math.sqrt(residuals @ residuals / degrees), 1e-12))

    def has_lognormal_residuals(self) -> bool:
        """Return whether the residuals of log y pass the Jarque–Bera test at the 1% level."""
        residuals = self._compute_residuals(np.log(self.y))
        z = residuals / (residuals.std() + 1e-300)
        return bool(len(z) * (np.mean(z**3) ** 2 / 6 + (np.mean(z**4) - 3) ** 2 / 24) < 9.21)

    def _compute_residuals(self, values: np.ndarray) -> np.ndarray:
        centered = values - values.mean()
        return centered - self._basis @ (centered @ self._basis)

    def score_bound(self, bound: Bound | None) -> float:
        """Return the maximum Gaussian log-likelihood per row, up to a constant, under `bound`."""
        latent = self.y if bound is None else bound.to_latent(self.y)
        log_jacobians = 0 * latent if bound is None else bound.compute_log_jacobian(self.y)
        std, codes = self.compute_residual_std(latent), self._codes
        if codes is None:
            return log_jacobians.mean() - math.log(std)
        y, x = (latent - latent.mean()) / std, self._basis * math.sqrt(len(codes))
        terms = evaluate_censored_gaussian(y, codes, *fit_tobit(x, y, codes, np.ones(len(y))))[0]
        return float(np.mean(terms + (codes == 0) * (log_jacobians - math.log(std))))


def is_nonnegative(y: np.ndarray) -> bool:
    """Return whether `y` (rows,) has no negative value, and that is unlikely to be by chance.

    The evidence is a repeated zero, skewness away from zero, or too many negative values expected
    under a Gaussian. A target far above zero has none, and needs no bound.
    """
    if y.min() < 0 or np.ptp(y) == 0:
        return False
    mean, std = np.mean(y / y.max()), np.std(y / y.max())
    skewness = np.mean(((y / y.max() - mean) / std) ** 3)
    expected_count = len(y) * NormalDist(mean, std).cdf(0)
    is_skewed = skewness > max(2 * math.sqrt(6 / len(y)), 0.5) and mean < 5 * std
    return bool(np.sum(y == 0) > 1 or is_skewed or expected_count > MIN_EXPECTED_NEGATIVE_COUNT)


def select_warp(
    x: np.ndarray,
    y: np.ndarray,
    bound: Bound,
    max_width: float = math.inf,
    codes: np.ndarray | None = None,
) -> Bound | None:
    """Return `bound` with the most likely width, or None if that gains less than `MIN_WARP_GAIN`.

    `y` (rows,) lies strictly inside `bound`, `x` holds its inputs, and `codes` any censoring.
    """
    if len(y) < 2:
        return None
    pilot = LinearPilot(x, y, codes)
    probabilities = np.minimum(KNOT_PROBABILITIES, max(1 - MIN_LINEAR_ROW_COUNT / len(y), 0.75))
    widths = np.quantile(bound.sign * (y - bound.value), probabilities).clip(max=max_width)
    candidates = [Bound(bound.target, bound.sign, bound.value, width) for width in widths.tolist()]
    best = max(candidates, key=pilot.score_bound)
    min_gain = MIN_WARP_GAIN * (1 if codes is None else np.mean(codes == 0)) + 2 / len(y)
    if not pilot.score_bound(best) > pilot.score_bound(None) + min_gain:
        return None
    is_small = len(y) <= MAX_PROCESS_ROW_COUNT and 0 < x.shape[1] <= MAX_PROCESS_COLUMN_COUNT
    if codes is None and is_small:
        # The linear pilot takes the curvature of a smooth function for skewed noise.
        log_jacobian = best.compute_log_jacobian(y).sum()
        if _compute_log_evidence(x, y) > _compute_log_evidence(x, best.to_latent(y)) + log_jacobian:
            return None
    return best


def _compute_log_evidence(x: np.ndarray, y: np.ndarray) -> float:
    """Return the log marginal likelihood of `y` (rows,) under a smooth Gaussian process."""
    mean, std, _ = compute_mean_and_std(y, weight := np.ones(len(y)))
    rows = ArrayData.from_arrays(x, ((y - mean) / std)[:, None], weight, float)
    process = optimize_process(rows, math.inf, np.random.default_rng(0))
    return process.compute_log_evidence(rows) - len(y) * math.log(std)
