"""Estimation of the correlation between the noise of several continuous targets."""

from dataclasses import replace
from typing import Any

import numpy as np

from errbar.core.data import Data
from errbar.core.posterior import Posterior
from errbar.predictive.chunks import OutputChunks
from errbar.training.selection import VALIDATION_BATCH_SIZE, sample_rows

MAX_ROW_COUNT, MAX_DEEP_ROW_COUNT = 2000, 128
MAX_TARGET_COUNT = 128
MIN_SHRINKAGE = 1e-4
"""It keeps the matrix positive definite if one target's noise is a multiple of another's."""


def add_noise_correlation(posterior: Posterior, data: Data, rng: np.random.Generator) -> Posterior:
    """Return `posterior` with a Gaussian copula for its noise, if it has several exact targets.

    The marginals are already fitted, so this is the second stage of inference functions for margins
    (Joe and Xu, 1996): the correlation of the normal scores of `data`. It is shrunk towards
    independence by its sampling variance (Schäfer and Strimmer, 2005).
    """
    likelihood: Any = posterior.likelihood
    if not 2 <= likelihood.target_count <= MAX_TARGET_COUNT or not likelihood.has_identity_link:
        return posterior
    from scipy.special import ndtri  # Slow to import, and one target does not need it.

    network, levels, weights = posterior.network, [], []
    rows = sample_rows(data, MAX_DEEP_ROW_COUNT if network.is_deep else MAX_ROW_COUNT, rng)
    for x, y, batch_weights in rows.iter_batches(VALIDATION_BATCH_SIZE):
        chunks = OutputChunks.from_outputs(posterior.compute_numpy_outputs(x))
        levels.append(likelihood.build_predictive(chunks).cdf(network.to_numpy(y)))
        weights.append(network.to_numpy(batch_weights))
    scores = ndtri(np.concatenate(levels).clip(1e-6, 1 - 1e-6))
    weight = np.concatenate(weights).astype(float) * ~np.isnan(scores).any(axis=1)
    scores = np.nan_to_num(scores)
    covariance = (scores.T * weight) @ scores + 1e-12 * np.eye(scores.shape[1])
    correlation = covariance / np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))
    squares = correlation[np.triu_indices_from(correlation, 1)] ** 2
    variance = np.sum((1 - squares) ** 2) * np.sum(weight**2) / max(weight.sum() ** 2, 1e-300)
    shrinkage = np.clip(variance / max(squares.sum(), 1e-300), MIN_SHRINKAGE, 1)
    # Under independence, the squares sum to `variance` with this relative standard deviation.
    is_significant = shrinkage < 1 / (1 + 2 * np.sqrt(2 / len(squares)))
    if not (weight.any() and is_significant):
        return posterior
    matrix = (1 - shrinkage) * correlation + shrinkage * np.eye(len(correlation))
    entries = tuple(map(tuple, matrix.tolist()))
    return replace(posterior, likelihood=replace(likelihood, noise_correlation=entries))
