"""Mixtures of negative binomial distributions, which are Poisson at the minimum dispersion.

Small counts are tabulated by the recurrence between consecutive probabilities, which is an order
of magnitude faster than the incomplete beta function that larger counts need.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from errbar.predictive.densities import evaluate_negative_binomial
from errbar.predictive.families.base import select_samples, solve_quantiles
from errbar.predictive.families.dispersed import MIN_DISPERSION, DispersedDistributions

MAX_TABULATED_COUNT = 512
"""Up to this count, a probability of zero that underflows implies negligible probabilities."""
MIN_TABULATED_TAIL = 1e-7
"""Below this probability, 1 − cdf has too few correct digits."""
TAIL_PANEL_COUNT = 200
MAX_SAMPLED_RATE = 1e18


@dataclass(frozen=True, eq=False)
class CountDistributions(DispersedDistributions):
    """Counts from `minimum` on. `means` and the variance mean + dispersion·mean² are above it."""

    minimum: int = 0

    @property
    def is_discrete(self) -> bool:
        return True

    def compute_moments(self) -> np.ndarray:
        return super().compute_moments() + np.array([self.minimum, 0, 0])[:, None, None]

    def compute_sample_log_probs(self, y: np.ndarray) -> np.ndarray:
        is_outside = (y < self.minimum) | np.isinf(y) | (y > np.floor(y))
        counts = np.where(is_outside, 0.0, y - self.minimum)
        terms = evaluate_negative_binomial(counts, np.log(self.means), self.shapes)[0]
        return np.where(is_outside, -np.inf, terms)

    def compute_cdf(self, y: np.ndarray, *, upper: bool = False) -> np.ndarray:
        counts = np.floor(y) - self.minimum
        max_count, table = counts.max(initial=0), [np.zeros(y.shape[1:])]
        for cdf in self._iter_cdfs():
            table.append(cdf)
            if len(table) > max_count + 1 or (cdf > 1 - 1e-13).all():
                break
        indices = np.nan_to_num(counts + 1).clip(0, len(table) - 1).astype(int)
        result = np.take_along_axis(np.stack(table), indices, axis=0)
        is_missing = (counts + 1 > indices) & (result <= 1 - 1e-13)
        if upper:
            result = 1 - result
            is_missing |= result < MIN_TABULATED_TAIL
        for point in np.flatnonzero(is_missing.any(axis=(1, 2))):
            cells = np.flatnonzero(is_missing[point])
            exact = self._compute_beta_cdf(counts[point].ravel()[cells], cells, upper)
            result[point][is_missing[point]] = exact
        return np.where(np.isnan(y), np.nan, result)

    def compute_quantile(self, probability: np.ndarray | float) -> np.ndarray:
        probabilities = np.broadcast_to(probability, self.means.shape[1:])
        counts, is_below = np.where(probabilities < 1, 0.0, np.inf), probabilities < 1
        for cdf in self._iter_cdfs():
            is_below &= cdf < probabilities
            counts += is_below
            if not is_below.any():
                return counts + self.minimum
        cells, remaining = np.flatnonzero(is_below), probabilities[is_below]
        roots = solve_quantiles(
            lambda x, index: self._compute_beta_cdf(x, cells[index], False),
            remaining,
            np.maximum(self.means.mean(axis=0)[is_below], MAX_TABULATED_COUNT),
        )
        nearest = roots.round()
        counts[is_below] = nearest + (self._compute_beta_cdf(nearest, cells, False) < remaining)
        return counts + self.minimum

    def compute_breakpoints(self) -> np.ndarray:
        """Return every tabulated count, and a grid of integers over the larger ones."""
        low, high = (self.compute_quantile(p) for p in (1e-6, 1 - 1e-6))
        last = min(high.max(initial=0), MAX_TABULATED_COUNT)
        points = np.arange(last + 1)[:, None, None] + 0 * high
        if (high <= last).all():
            return points
        grid = np.geomspace(np.maximum(low, last), np.maximum(high, last), TAIL_PANEL_COUNT)
        return np.concatenate([points, grid.round()])

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        means, shapes = select_samples((self.means, self.shapes), count, rng)
        rates = np.minimum(rng.gamma(shapes, means / shapes), MAX_SAMPLED_RATE)
        return rng.poisson(rates) + float(self.minimum)

    def _iter_cdfs(self) -> Iterator[np.ndarray]:
        """Yield the CDF (rows, targets) at 0, 1, ..., `MAX_TABULATED_COUNT`."""
        excess = self.dispersions * self.means
        mass = np.exp(-self.shapes * np.log1p(excess)) / len(self.means)
        ratio, increment, cdf = self.means / (1 + excess), excess / (1 + excess), 0.0
        for count in range(1, MAX_TABULATED_COUNT + 2):
            cdf = np.minimum(cdf + mass.sum(axis=0), 1)
            yield cdf
            mass *= ratio
            mass *= 1 / count
            ratio += increment

    def _compute_beta_cdf(self, counts: np.ndarray, cells: np.ndarray, upper: bool) -> np.ndarray:
        """Return `compute_cdf` at the real `counts`, for the flat indices `cells`."""
        from scipy import special  # Slow to import, and most predictions do not need it.

        means, shapes = (a.reshape(len(a), -1)[:, cells] for a in (self.means, self.shapes))
        after = np.minimum(counts + 1, 1e300)
        if (self.dispersions == MIN_DISPERSION).all():
            return (special.gammainc if upper else special.gammaincc)(after, means).mean(axis=0)
        if upper:
            return special.betainc(after, shapes, means / (means + shapes)).mean(axis=0)
        return special.betainc(shapes, after, shapes / (means + shapes)).mean(axis=0)
