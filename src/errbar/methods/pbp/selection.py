"""Cross-validation of the training schedule and the noise variance on small tables."""

from collections.abc import Callable, Sequence
from statistics import NormalDist

import numpy as np

from errbar.core.data import ArrayData
from errbar.methods.pbp.fitting import Schedule
from errbar.methods.pbp.posterior import PropagatedGaussian

FOLD_COUNT = 4
NOISE_GRID_SIZE = 200


def cross_validate(
    schedules: Sequence[Schedule],
    fit: Callable[[ArrayData, Schedule], PropagatedGaussian],
    rows: ArrayData,
    rng: np.random.Generator,
) -> tuple[Schedule, np.ndarray]:
    """Return the best of `schedules` and by how much it underestimates each noise variance.

    A network fits few rows almost exactly, so its own noise estimate is too low, by a factor that
    depends on the schedule. With the out-of-fold estimate all schedules predict a similar std.
    The first schedule is chosen unless another is better by one paired standard error.
    """
    folds = rng.permutation(rows.row_count) % FOLD_COUNT
    weights = rows.weight / rows.weight.sum(dtype=float)
    noise_corrections, losses = [], []
    for schedule in schedules:
        mean, variance = np.empty((2, *rows.y.shape))
        fitted_noise = np.zeros(rows.y.shape[1])
        for fold in range(FOLD_COUNT):
            is_test = folds == fold
            posterior = fit(rows.take_rows(~is_test), schedule)
            mean[is_test], variance[is_test] = posterior.predict_moments(rows.x[is_test])
            fitted_noise += posterior.noise_variance / FOLD_COUNT
        squared_errors = (rows.y - mean) ** 2
        noise = _estimate_noise_variance(squared_errors, variance, fitted_noise, weights)
        noise_corrections.append(noise - fitted_noise)
        losses.append(_compute_nll(squared_errors, variance + noise).sum(axis=1))
    differences = np.array(losses) - losses[0]
    mean_difference = differences @ weights
    standard_error = np.linalg.norm((differences - mean_difference[:, None]) * weights, axis=1)
    best_index = int(np.argmin(mean_difference + standard_error))
    return schedules[best_index], noise_corrections[best_index]


def _estimate_noise_variance(
    squared_errors: np.ndarray, variance: np.ndarray, min_noise: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return each target's maximum-likelihood noise variance, at least `min_noise`.

    A few large errors can dominate the likelihood, so the result is capped at the variance with
    which 90% intervals cover 90% of the rows.
    """
    grid = np.geomspace(min_noise, min_noise + squared_errors.max(axis=0), NOISE_GRID_SIZE)
    losses = weights @ _compute_nll(squared_errors, variance + grid[:, None])
    estimate = np.take_along_axis(grid, losses.argmin(axis=0)[None], axis=0)[0]
    z_score = NormalDist().inv_cdf(0.95)
    max_noise = np.quantile(squared_errors / z_score**2 - variance, 0.9, axis=0, method="higher")
    return np.maximum(np.minimum(estimate, max_noise), min_noise)


def _compute_nll(squared_errors: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Return the Gaussian negative log-likelihood, without its constant."""
    return 0.5 * (np.log(variance) + squared_errors / variance)
