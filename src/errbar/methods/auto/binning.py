"""Piecewise-linear encoding of numeric inputs (Gorishniy, Rubachev and Babenko, 2022)."""

from itertools import pairwise

import numpy as np

MAX_BIN_COUNT = 400
QUANTILE_ROW_COUNT = 20_000


def build_quantile_bins(x: np.ndarray, rng: np.random.Generator) -> np.ndarray | None:
    """Return (column, lower edge, upper edge) for bins between quantiles of each column of `x`.

    A column gets 4 to 40 bins, more with more rows. The result is None if `MAX_BIN_COUNT` allows
    fewer than 3 per column. `rng` samples the rows of a table above `QUANTILE_ROW_COUNT` rows.
    """
    bin_count = int(np.clip(0.4 * np.sqrt(len(x)), 4, 40))
    if len(x) > QUANTILE_ROW_COUNT:
        x = x[rng.choice(len(x), QUANTILE_ROW_COUNT, replace=False)]
    # Constant and binary columns gain nothing from bins.
    columns = np.flatnonzero(((x > x.min(axis=0)) & (x < x.max(axis=0))).any(axis=0))
    bin_count = min(bin_count, MAX_BIN_COUNT // max(len(columns), 1))
    if bin_count < 3:
        return None
    edges = np.quantile(x[:, columns], np.linspace(0, 1, bin_count + 1), axis=0, method="nearest")
    bins = [
        (column, lower, upper)
        for column, column_edges in zip(columns, edges.T, strict=True)
        for lower, upper in pairwise(np.unique(column_edges))
        if upper - lower > 1e-5
    ]
    return np.array(bins, float) if bins else None
