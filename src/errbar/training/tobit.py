"""Linear regression on censored targets (Tobin, 1958)."""

import numpy as np

from errbar.predictive.censoring import evaluate_censored_gaussian

EM_STEP_COUNT = 40


def fit_tobit(
    x: np.ndarray, y: np.ndarray, codes: np.ndarray, weight: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's mean and the noise std (1,), by expectation-maximization.

    `x` (rows, columns) and `y` (rows,) are standardized, since the ridge penalty is 1. `codes`
    holds the censoring codes of `y`.
    """
    x = np.column_stack([x, np.ones(len(y))])
    weighted = x.T * weight
    projection = np.linalg.solve(weighted @ x + np.eye(x.shape[1]), weighted)
    mean, std = np.zeros(len(y)), np.ones(1)
    for _ in range(EM_STEP_COUNT):
        _, grad_mean, grad_std = np.array(evaluate_censored_gaussian(y, codes, mean, std))
        residuals, squares = std**2 * grad_mean, std**2 * (1 + std * grad_std)
        change = x @ (projection @ (mean + residuals)) - mean
        variance = np.average(squares - 2 * residuals * change + change**2, weights=weight)
        mean, std = mean + change, np.sqrt([max(variance, 1e-8)])
    return mean, std
