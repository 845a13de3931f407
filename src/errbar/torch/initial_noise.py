"""The noise scale from which a trained module continues training.

A likelihood starts at half the targets' std, and a run of gradient steps changes that by a factor
of about ten at most. A skip connection or a close fit can leave residuals far smaller than that.
"""

import math
from contextlib import suppress

import numpy as np

from errbar.backends.torch.data import ModuleData
from errbar.backends.torch.network import ModuleNetwork
from errbar.errors import ErrbarError
from errbar.likelihoods.base import Likelihood
from errbar.methods.laplace import Laplace
from errbar.torch.targets import compute_residuals, get_first_batch
from errbar.training.selection import sample_rows

DEEP_ROW_COUNT = 512


def estimate_initial_noise(
    network: ModuleNetwork, likelihood: Likelihood, data: ModuleData, rng: np.random.Generator
) -> np.ndarray | None:
    """Return each target's expected RMSE on new rows; None if untrained or without noise scales.

    The estimate is generalized cross-validation, RMSE / (1 − γ/N) for γ effective parameters and N
    target values, so a module that interpolates its rows does not start overconfident. It is at
    most the likelihood's default, and at most the RMSE at random weights.
    """
    if not (network.pretrained and likelihood.noise_scale_count and likelihood.has_identity_link):
        return None
    batch = get_first_batch(network, data)

    def compute_rmse(*, reinitialize: bool) -> np.ndarray:
        weights = network.initialize_weights(rng, reinitialize=reinitialize)
        outputs = network.compute_outputs(weights[None], batch[0])[0]
        residuals = compute_residuals(likelihood, outputs, batch)
        return network.to_numpy(residuals.square().mean(0).sqrt())

    default = likelihood.to_scale(likelihood.initial_noise[: likelihood.noise_scale_count])
    rmse, scales = (
        compute_rmse(reinitialize=False),
        np.fmin(default, compute_rmse(reinitialize=True)),
    )
    if (rmse < scales / 2).any():  # A smaller gain is not worth a pass for the curvature.
        with suppress(ErrbarError):  # The curvature may exceed its memory limit.
            # Fewer rows overestimate γ/N, which training corrects.
            rows = sample_rows(data, DEEP_ROW_COUNT, rng) if network.is_deep else data
            fitted = Laplace().fit(network, likelihood, rows, rng)
            leverage = fitted.diagnostics["effective_parameters"] / (fitted.row_count * len(rmse))
            scales = np.fmin(scales, rmse / (1 - leverage) if leverage < 1 else math.inf)
    return scales
