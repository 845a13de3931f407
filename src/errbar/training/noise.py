"""The noise parameters in theta: access, and estimates from residuals."""

import numpy as np

from errbar.core.data import Data
from errbar.core.network import Network
from errbar.core.posterior import Samples
from errbar.likelihoods.base import Likelihood
from errbar.likelihoods.missing import compute_observed_log_prob, zero_missing
from errbar.training.selection import VALIDATION_BATCH_SIZE, sample_probe_inputs, sample_rows
from errbar.utils.arrays import Array, get_namespace

RESIDUAL_ROW_COUNT = 1024
RAW_SHAPE_BOUNDS = (-14.0, 30.0)


def get_noise_scales(network: Network, likelihood: Likelihood, theta: Array) -> np.ndarray:
    """Return the noise scales in `theta`, in float64."""
    raw = theta[network.weight_count :][: likelihood.noise_scale_count]
    return likelihood.to_scale(network.to_numpy(raw).astype(float))


def replace_noise_scales(
    network: Network, likelihood: Likelihood, theta: Array, scales: np.ndarray
) -> Array:
    """Return `theta` with the noise scales `scales`, without modifying it."""
    if not len(scales):
        return theta
    raw = network.asarray(likelihood.to_raw_scale(scales))
    return get_namespace(theta).concat(
        [theta[: network.weight_count], raw, theta[network.weight_count + len(raw) :]]
    )


def measure_rmse(samples: Samples, data: Data, rng: np.random.Generator) -> np.ndarray:
    """Return each target's RMSE, pooled over the networks in `samples`, on some rows of `data`."""
    to_numpy, squares, count = samples.network.to_numpy, np.zeros(1), np.full(1, 1e-30)
    subset = sample_rows(data, RESIDUAL_ROW_COUNT, rng)
    for x, y, weight in subset.iter_batches(VALIDATION_BATCH_SIZE):
        means = samples.likelihood.compute_mean(samples.compute_outputs(x).values)
        errors = to_numpy(zero_missing(means - y, y))
        squares = squares + to_numpy(weight) @ np.mean(errors**2, axis=0)
        count = count + to_numpy(weight) @ ~np.isnan(to_numpy(y))
    return np.sqrt(squares / count)


def fit_shape_parameters(
    network: Network, likelihood: Likelihood, theta: Array, data: Data, rng: np.random.Generator
) -> Array:
    """Return `theta` with the maximum-likelihood noise, if it has parameters other than scales.

    Training learns such parameters, a dispersion for example, but a trained module has none.
    """
    if likelihood.noise_parameter_count == likelihood.noise_scale_count:
        return theta
    from scipy.optimize import minimize  # Slow to import, and seldom needed.

    weights, batches = theta[: network.weight_count], []
    for x, y, weight in sample_rows(data, RESIDUAL_ROW_COUNT, rng).iter_batches(
        VALIDATION_BATCH_SIZE
    ):
        arrays = network.compute_outputs(weights[None], x)[0], y, weight
        batches.append([network.to_numpy(array).astype(float) for array in arrays])
    outputs, targets, row_weights = map(np.concatenate, zip(*batches, strict=True))

    def compute_loss(noise: np.ndarray) -> float:
        log_probs = compute_observed_log_prob(likelihood, outputs, targets, noise)
        return -float(np.average(log_probs, weights=row_weights))

    initial = likelihood.initial_noise
    noise = minimize(compute_loss, initial, bounds=[RAW_SHAPE_BOUNDS] * len(initial)).x
    return get_namespace(theta).concat([weights, network.asarray(noise)])


def subtract_sample_variance(
    error: np.ndarray, samples: Samples, data: Data, rng: np.random.Generator
) -> np.ndarray:
    """Return the noise std √(`error`² − variance between samples), and at least `error` / 2."""
    if not len(error):
        return error
    outputs = samples.compute_outputs(sample_probe_inputs(samples.network, data, rng)).values
    variance = samples.network.to_numpy(outputs).var(axis=0).mean(axis=0)[: len(error)]
    return np.sqrt(np.maximum(error**2 - variance, error**2 / 4))
