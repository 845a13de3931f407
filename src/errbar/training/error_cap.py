"""An upper bound on the expected error of a trained regression module.

The evidence overestimates that error, because it counts residual initialization as signal and
block-diagonal curvature overcounts the effective parameters. The network's output at a new row is
instead modeled by interpolating its outputs at the other rows. For a smooth network that gives
about the training error, and for one that has memorized noise, the error that this noise causes.
"""

import math

import numpy as np

from errbar.core.data import Data
from errbar.training.leave_one_out import (
    DEFAULT_ROW_COUNT,
    KernelRidge,
    RowSample,
    count_total_rows,
    has_row_observations,
    plan_jacobian_storage,
)
from errbar.training.marginal_likelihood import MAPEstimate

MIN_ROW_COUNT = 128
MAX_JACOBIAN_ELEMENTS = 2**25
"""If the Jacobians of `MIN_ROW_COUNT` rows exceed this, the error is not estimated."""
MAX_SMOOTH_LEVERAGE = 0.1
"""The limit on γ/N in Mallows' correction for the smooth overfitting that interpolation misses."""


def estimate_test_error(
    estimate: MAPEstimate, data: Data, rng: np.random.Generator
) -> np.ndarray | None:
    """Return each target's leave-one-out RMSE on a sample of `data`; None if it does not apply."""
    network, theta = estimate.network, estimate.theta
    # A network trained from scratch was regularized by the same parameter count, so it is exempt.
    if not (network.pretrained and estimate.likelihood.is_homoscedastic_gaussian):
        return None
    if not has_row_observations(data):
        return None
    is_factored, row_size = plan_jacobian_storage(network, theta, data)
    max_rows = min(MAX_JACOBIAN_ELEMENTS // row_size, DEFAULT_ROW_COUNT)
    if max_rows < min(count_total_rows(network, data), MIN_ROW_COUNT):
        return None
    sample = RowSample.from_data(network, theta, data, max_rows, rng)
    if not sample.batches:
        return None
    grams = [sample.compute_tangent_kernel(is_factored)]
    if is_factored[0]:
        grams.append(sample.compute_input_kernel()[0])
    outputs, offset = sample.outputs, sample.outputs.mean(axis=0)
    candidates = [
        offset + KernelRidge(gram).predict_left_out(outputs - offset)
        for gram in grams
        if np.isfinite(gram).all()
    ]
    if not candidates:
        return None
    predictions = min(candidates, key=lambda candidate: np.sum((candidate - outputs) ** 2))
    # The sample supplies only the excess over the training error, which is known on all rows.
    excess = (sample.y - predictions) ** 2 - (sample.y - outputs) ** 2
    excess = np.average(excess, axis=0, weights=sample.row_weights + 1e-30).clip(min=0)
    row_count, _, rss = estimate.statistics
    optimism = 1 + 2 * min(estimate.leverage, MAX_SMOOTH_LEVERAGE)
    return np.sqrt(optimism * rss / row_count * estimate.noise_scales**2 + excess)


def compute_error_scale(estimate: MAPEstimate, test_error: np.ndarray | None) -> float:
    """Return the factor, at most 1, that lowers the expected error of `estimate` to `test_error`.

    The evidence of a single layer is exact, so its factor is 1.
    """
    if test_error is None or len(estimate.precision.prior) == 1:
        return 1.0
    factor = math.sqrt(np.mean((test_error / estimate.expected_error) ** 2))
    min_factors = 1.01 * estimate.likelihood.min_noise_std / estimate.noise_scales
    return float(min(max(factor, min_factors.max()), 1.0))
