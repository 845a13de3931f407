"""Choosing between input-dependent and constant noise by a posterior predictive check.

A few rows whose extreme targets the inputs explain, such as a rare promotion, cannot identify a
noise scale of their own. The chains then drift to a scale far above those rows' residuals, and
lose their mean.
"""

from collections.abc import Callable
from typing import cast

import numpy as np

from errbar.core.data import ArrayData
from errbar.core.posterior import Posterior
from errbar.predictive.regression import RegressionPredictive

MIN_EXTREME_TARGET = 3.0
"""In standard deviations of the target."""
MAX_STD_TO_RESIDUAL_RATIO = 2.0
MIN_STD_TO_TARGET_RATIO = 0.5
"""A smaller predictive std still separates the extreme rows from the others."""
MAX_SCORED_ROW_COUNT = 2000


def select_noise_model(
    posterior: Posterior, fit_constant_noise: Callable[[], Posterior], rows: ArrayData
) -> Posterior:
    """Return `posterior`, unless it fails on extreme `rows` and constant noise scores better."""
    magnitudes = abs(rows.y).max(axis=1)
    order = np.argsort(-magnitudes)[:MAX_SCORED_ROW_COUNT]
    extreme = rows.take_rows(order[magnitudes[order] > MIN_EXTREME_TARGET])
    if extreme.row_count == 0:
        return posterior
    dist = cast(RegressionPredictive, posterior.predict_dist(extreme.x))
    variance = np.mean(dist.std**2)
    squared_residual = np.mean((dist.mean - extreme.y.reshape(dist.shape)) ** 2)
    min_variance = MIN_STD_TO_TARGET_RATIO**2 * np.mean(extreme.y**2)
    if variance <= max(MAX_STD_TO_RESIDUAL_RATIO**2 * squared_residual, min_variance):
        return posterior
    scored = rows.take_rows(order)

    def compute_crps(candidate: Posterior) -> float:
        return float(
            cast(RegressionPredictive, candidate.predict_dist(scored.x)).crps(scored.y).mean()
        )

    return min(posterior, fit_constant_noise(), key=compute_crps)
