"""Selection of a monotone warp for each skewed or heavy-tailed input."""

import numpy as np

from errbar.backends.mixed.features import WarpLayer

MAX_ROW_COUNT = 2000
CENTER_QUANTILES = (0, 0.5, 1)
RELATIVE_SCALES = (1, 0.3, 0.1, 0.03, 0.01)
"""The candidates for `WarpLayer.scale`, in standard deviations of the input."""
MIN_CORRELATION_GAIN = 0.02
LOG_SCALE_PENALTY = 0.002
"""Selects the weakest of several warps that normalize an input about equally well."""


def compute_normal_scores(values: np.ndarray) -> np.ndarray:
    """Return the standard normal quantile of each value's average rank in its column."""
    from scipy.special import ndtri  # Slow to import, and not needed for prediction.

    ranks = np.empty(values.shape)
    for index, column in enumerate(values.T):
        _, codes, counts = np.unique(column, return_inverse=True, return_counts=True)
        ranks[:, index] = (counts.cumsum() - (counts - 1) / 2)[codes]
    return ndtri(ranks / (len(values) + 1))


def fit_warp_layer(x: np.ndarray, rng: np.random.Generator) -> WarpLayer | None:
    """Return warps that make columns of `x` more normal and standardize them; None if none does.

    The criterion is the correlation with the normal scores, on at most `MAX_ROW_COUNT` rows.
    """
    if len(x) > MAX_ROW_COUNT:
        x = x[rng.choice(len(x), MAX_ROW_COUNT, replace=False)]
    columns = np.flatnonzero(((x > x.min(axis=0)) & (x < x.max(axis=0))).any(axis=0))
    values = x[:, columns].astype(float)
    scores = compute_normal_scores(values)
    scores = (scores - scores.mean(axis=0)) / scores.std(axis=0)

    def compute_correlations(warped: np.ndarray, selected: np.ndarray | slice) -> np.ndarray:
        return np.mean(warped * scores[:, selected], axis=0) / warped.std(axis=0)

    thresholds = compute_correlations(values, slice(None)) + MIN_CORRELATION_GAIN
    candidates = np.flatnonzero(thresholds < 1)
    values, best = values[:, candidates], thresholds[candidates]
    if not len(candidates):
        return None
    centers, scales, stds = np.zeros(len(best)), np.zeros(len(best)), values.std(axis=0)
    for center in np.quantile(values, CENTER_QUANTILES, axis=0):
        for ratio in RELATIVE_SCALES:
            warped = np.arcsinh((values - center) / (ratio * stds))
            criterion = compute_correlations(warped, candidates) + LOG_SCALE_PENALTY * np.log(ratio)
            is_best = criterion > best
            centers[is_best], scales[is_best] = center[is_best], ratio * stds[is_best]
            best = np.maximum(best, criterion)
    if not (is_warped := scales > 0).any():
        return None
    centers, scales = centers[is_warped], scales[is_warped]
    warped = np.arcsinh((values[:, is_warped] - centers) / scales)
    gain = 1 / warped.std(axis=0)
    columns = columns[candidates[is_warped]]
    return WarpLayer(columns, centers, scales, gain, -gain * warped.mean(axis=0))
