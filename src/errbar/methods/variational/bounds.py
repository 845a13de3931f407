"""The terms of variational objectives, for numpy arrays and tensors."""

import math

from errbar.utils.arrays import ArrayT, get_namespace

PRUNING_SIGNAL_TO_NOISE = 0.83
"""The |μ|/σ below which a weight can be pruned with little loss (Graves, 2011)."""


def compute_gaussian_kl(
    mean: ArrayT, std: ArrayT, prior_mean: ArrayT | float = 0.0, prior_std: ArrayT | float = 1.0
) -> ArrayT:
    """Return KL(N(mean, std²) ‖ N(prior_mean, prior_std²)), elementwise."""
    ratio, distance = std / prior_std, (mean - prior_mean) / prior_std
    return 0.5 * (ratio * ratio + distance * distance - 1) - get_namespace(ratio).log(ratio)


def compute_renyi_bound(log_weights: ArrayT, alpha: float) -> ArrayT:
    """Return the Rényi bound from K values of log p(D, θ) − log q(θ) along the first axis.

    It is [logsumexp((1 − α)·log w) − log K] / (1 − α): the mean at α = 1, the maximum at
    α = −∞ and the minimum at +∞. Its gradient weights the samples by softmax((1 − α)·log w).
    """
    xp = get_namespace(log_weights)
    if alpha == 1:
        return xp.mean(log_weights, axis=0)
    extremum = (xp.max if alpha < 1 else xp.min)(log_weights, axis=0)
    if math.isinf(alpha):
        return extremum
    # expm1 and log1p avoid the cancellation that log-sum-exp has as α approaches 1.
    excess = xp.expm1((1 - alpha) * (log_weights - extremum))
    return extremum + xp.log1p(xp.mean(excess, axis=0)) / (1 - alpha)
