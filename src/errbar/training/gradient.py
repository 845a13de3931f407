"""The full-batch log-likelihood and its gradient, for second-order optimization."""

import numpy as np

from errbar.core.data import Data
from errbar.core.network import Network, Objective
from errbar.jit.cache import jitable
from errbar.jit.simd.fusion import fused
from errbar.likelihoods.base import Likelihood
from errbar.utils.arrays import Array

BATCH_SIZE = 256


@fused(updates=1)
def _add_gradient(total: Array, gradient: Array) -> Array:
    return total + gradient


@jitable
def _sum_over_batches(
    objective: Objective, start: int, stop: int, theta: Array, gradients: Array, value: Array
) -> None:
    for _ in range(start, stop):
        objective.load_next_batch()
        value[0] += objective.forward(theta)
        objective.backward(theta, gradients[0])
        _add_gradient(gradients[1], gradients[0])


class FullBatchGradient:
    """A callable from theta to the log-likelihood of all rows of `data`, and its gradient."""

    def __init__(
        self, network: Network, likelihood: Likelihood, data: Data, rng: np.random.Generator
    ) -> None:
        self._network = network
        self._objective = network.create_objective(likelihood, data, BATCH_SIZE, rng, shuffle=False)

    def __call__(self, theta: Array) -> tuple[float, Array]:
        gradients, value = map(self._network.asarray, (np.zeros((2, len(theta))), np.zeros(1)))
        batch_count = self._objective.batches_per_epoch
        self._objective.run(_sum_over_batches, 0, batch_count, theta, gradients, value)
        return float(value[0]) / batch_count, gradients[1] / batch_count
