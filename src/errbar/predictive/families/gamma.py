"""Mixtures of gamma distributions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from errbar.predictive.densities import evaluate_log_gamma
from errbar.predictive.families.base import PANEL_PROBABILITIES, select_samples, solve_quantiles
from errbar.predictive.families.dispersed import DispersedDistributions


@dataclass(frozen=True, eq=False)
class GammaDistributions(DispersedDistributions):
    """Each sample's variance is dispersion·mean²."""

    def compute_sample_log_probs(self, y: np.ndarray) -> np.ndarray:
        is_outside = (y <= 0) | np.isinf(y)
        log_y = np.log(np.where(is_outside, 1.0, y))
        terms = evaluate_log_gamma(log_y - np.log(self.means), self.shapes)[0] - log_y
        return np.where(is_outside, -np.inf, terms)

    def compute_cdf(self, y: np.ndarray, *, upper: bool = False) -> np.ndarray:
        results = [_compute_cdf(np.maximum(v, 0), self.means, self.shapes, upper) for v in y]
        return np.reshape(results, y.shape)

    def compute_quantile(self, probability: np.ndarray | float) -> np.ndarray:
        initial = self._approximate_quantile(np.clip(probability, 1e-15, 1 - 1e-15))
        means, shapes = (a.reshape(len(a), initial.size) for a in (self.means, self.shapes))
        probabilities = np.broadcast_to(probability, initial.shape)
        quantiles = solve_quantiles(
            lambda x, index: _compute_cdf(x, means[:, index], shapes[:, index], False),
            probabilities.ravel(),
            initial.ravel(),
        ).reshape(initial.shape)
        return np.where(probabilities == 0, 0.0, np.where(probabilities == 1, np.inf, quantiles))

    def compute_breakpoints(self) -> np.ndarray:
        """Return approximate quantiles, and two beyond them for the mixture's heavier tails."""
        points = [self._approximate_quantile(p) for p in PANEL_PROBABILITIES]
        return np.stack([0 * points[0], *points, 4 * points[-1]])

    def _approximate_quantile(self, probability: np.ndarray | float) -> np.ndarray:
        """Return the quantile of the gamma distribution with each mixture's mean and variance."""
        from scipy.special import gammaincinv  # Slow to import, and seldom needed.

        mean, *stds = self._moments
        shape = (mean / np.hypot(*stds)) ** 2
        return np.maximum(gammaincinv(shape, probability) * mean / shape, 1e-250)

    @cached_property
    def _moments(self) -> np.ndarray:
        return self.compute_moments()

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        means, shapes = select_samples((self.means, self.shapes), count, rng)
        return np.maximum(rng.gamma(shapes, means / shapes), np.finfo(float).tiny)


def _compute_cdf(y: np.ndarray, means: np.ndarray, shapes: np.ndarray, upper: bool) -> np.ndarray:
    from scipy import special  # Slow to import, and most predictions do not need it.

    with np.errstate(over="ignore"):
        return (special.gammaincc if upper else special.gammainc)(shapes, y / means * shapes).mean(
            0
        )
