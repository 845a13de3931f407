"""The predictive mean of each posterior sample in the targets' units, and its input gradient."""

from typing import cast

import numpy as np

from errbar.core.posterior import Posterior, Samples
from errbar.likelihoods.base import Likelihood
from errbar.likelihoods.regression import RegressionLikelihood
from errbar.predictive.chunks import Outputs
from errbar.predictive.transform import TargetTransform

DIFFERENCE_STEP = 1e-6
GRADIENT_SAMPLE_COUNT = 32


def compute_sample_means(
    likelihood: Likelihood, transform: TargetTransform | None, outputs: Outputs
) -> np.ndarray:
    """Return (samples, rows, targets), or class probabilities if `transform` is None."""
    values, noise = outputs.values.astype(float), outputs.noise.astype(float)
    if transform is None:
        return likelihood.compute_mean(values)
    return cast(RegressionLikelihood, likelihood).compute_target_means(values, noise, transform)


def compute_mean_gradient(
    posterior: Posterior, transform: TargetTransform | None, x: np.ndarray, cotangents: np.ndarray
) -> np.ndarray:
    """Return the gradient with respect to the features `x` of Σ `cotangents` · predictive mean."""
    cotangents = np.reshape(cotangents, (len(x), -1))
    if transform is None or not transform.bounds:
        scaled = cotangents * (transform.scale if transform else 1)
        return posterior.compute_mean_gradient(x, posterior.network.asarray(scaled))

    # A bounded mean depends on every output. The outputs are few, so central differences in
    # float64 differentiate this step; the network's gradient is exact.
    if not isinstance(posterior, Samples):
        posterior = posterior.draw_samples(GRADIENT_SAMPLE_COUNT, np.random.default_rng(0))
    values, noise, _ = posterior.compute_outputs(x)
    grad_outputs = np.empty(values.shape)
    for index, step in enumerate(DIFFERENCE_STEP * np.eye(values.shape[-1])):
        above, below = (
            compute_sample_means(posterior.likelihood, transform, Outputs(values + change, noise))
            for change in (step, -step)
        )
        grad_outputs[..., index] = np.sum((above - below) * cotangents, axis=-1)
    grad_outputs /= 2 * DIFFERENCE_STEP * len(values)
    return posterior.network.compute_input_gradient(posterior.thetas, x, grad_outputs)
