"""The initial state of a chain's Adam warm start."""

import numpy as np

from errbar.core.network import Network
from errbar.likelihoods.base import Likelihood
from errbar.training.noise import replace_noise_scales
from errbar.training.optimizer import initialize_theta
from errbar.utils.arrays import Array


def initialize_chain(
    network: Network,
    likelihood: Likelihood,
    noise: float | None,
    rng: np.random.Generator,
) -> tuple[Array, list[int]]:
    """Return the initial theta, and the indices of its entries that `noise`, if given, fixes."""
    theta, count = initialize_theta(network, likelihood, rng), likelihood.noise_scale_count
    if noise is not None:
        theta = replace_noise_scales(network, likelihood, theta, np.full(count, float(noise)))
        return theta, list(range(network.weight_count, network.weight_count + count))
    return theta, []
