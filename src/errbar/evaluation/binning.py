"""Scoring by the probability of common bins, on which a mass and a density are comparable.

Whether a model has point masses is known only after its fit. So every regression record carries a
second version of its scores under `PREFIX`, and `select_scores` keeps one version for all models.
"""

from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from errbar.predictive import censored_scores
from errbar.predictive.censored_scores import NumericDistribution

PREFIX = "binned_"
MAX_BIN_COUNT = 100
"""The number of quantile bins. Each value that holds a bin's share of the rows adds its own."""


class BinnedTargets(NamedTuple):
    """The targets `y`, and the intervals (`lower`, `upper`] to which binning coarsens them."""

    y: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    @classmethod
    def from_edges(
        cls, edges: list[np.ndarray], y: np.ndarray, censoring: np.ndarray | None
    ) -> Self:
        """Bin each target of `y` by its `edges`. A censored value keeps its own tail."""
        pairs = zip(edges, y.reshape(len(y), -1).T, strict=True)
        bounds = [each[np.searchsorted(each, values) - np.c_[[1, 0]]] for each, values in pairs]
        lower, upper = np.stack(bounds, axis=-1).reshape(2, *y.shape)
        if censoring is not None:
            lower = np.select([censoring > 0, censoring < 0], [y, -np.inf], lower)
            upper = np.select([censoring > 0, censoring < 0], [np.inf, y], upper)
        return cls(y, lower, upper)

    def compute_pit(self, dist: NumericDistribution) -> np.ndarray:
        """Return the probability integral transform, drawn uniformly within each interval."""
        return censored_scores.draw_pit(*self._compute_cdfs(dist))

    def compute_scores(self, dist: NumericDistribution) -> dict[str, float]:
        """Return `nll` and `calibration_error`. The NLL sums the targets' marginal terms."""
        cdfs = self._compute_cdfs(dist)
        bounds, points = self._get_bounds()
        sfs = np.where(np.isinf(bounds), bounds < 0, dist.sf(points))
        mass = np.where(cdfs[0] < 0.5, cdfs[1] - cdfs[0], sfs[0] - sfs[1])  # Avoids cancellation.
        log_mass = censored_scores.compute_log_mass(dist, self.y, mass)
        pit = censored_scores.draw_pit(*cdfs)
        return {
            "nll": float(-log_mass.sum() / len(self.y)),
            "calibration_error": censored_scores.compute_pit_calibration_error(pit),
        }

    def _compute_cdfs(self, dist: NumericDistribution) -> np.ndarray:
        bounds, points = self._get_bounds()
        return np.where(np.isinf(bounds), bounds > 0, dist.cdf(points))

    def _get_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the stacked bounds, and a copy with `y` in place of each infinite one."""
        bounds = np.stack([self.lower, self.upper])
        return bounds, np.where(np.isinf(bounds), self.y, bounds)


def compute_bin_edges(values: np.ndarray) -> np.ndarray:
    """Return edges from −∞ to ∞ that lie halfway between distinct training `values`, (rows,).

    With up to `MAX_BIN_COUNT` distinct values, each has its own bin. With more, the bins have equal
    frequencies, and a frequent value, such as the zero of a hurdle, still has its own.
    """
    distinct, counts = np.unique(values, return_counts=True)
    is_edge = ~np.isclose(distinct[:-1], distinct[1:], rtol=1e-12, atol=0)
    if len(distinct) > MAX_BIN_COUNT:
        quantile_bins = np.cumsum(np.r_[0, counts[:-1]]) * MAX_BIN_COUNT // len(values)
        is_frequent = counts * MAX_BIN_COUNT >= len(values)
        is_edge &= (np.diff(quantile_bins) > 0) | is_frequent[1:]
    return np.r_[-np.inf, (distinct[:-1] + np.diff(distinct) / 2)[is_edge], np.inf]


def add_prefix(columns: dict[str, Any]) -> dict[str, Any]:
    """Return `columns` under the names that mark them as the binned version."""
    return {PREFIX + name: value for name, value in columns.items()}


def select_scores(table: pd.DataFrame, is_binned: bool) -> pd.DataFrame:
    """Return `table` without its binned columns, which replace the others if `is_binned`."""
    names = [name for name in table if name.startswith(PREFIX)]
    binned = {name.removeprefix(PREFIX): table[name] for name in names if is_binned}
    return table.drop(columns=names).assign(**binned)
