"""Stochastic gradient descent with momentum, at a constant rate."""

from typing import Any

import numpy as np

from errbar.core.network import Network, Objective
from errbar.jit.cache import jitable
from errbar.jit.simd.fusion import fused
from errbar.training.optimizer import Optimizer
from errbar.utils.arrays import Array

MOMENTUM = 0.9


@fused(updates=2)
def _update_weights(
    weights: Array, velocity: Array, gradient: Array, prior_precision: Array, rate: Array
) -> tuple[Array, Array]:
    velocity = MOMENTUM * velocity + gradient - prior_precision * weights
    return weights + rate * velocity, velocity


@jitable
def _run_sgd_steps(
    objective: Objective,
    start_step: int,
    stop_step: int,
    theta: Array,
    buffers: Array,
    prior_precision: Array,
    n: int,
    rate: float,
    step_count: int,
    log_likelihood_sums: np.ndarray,
) -> None:
    """Update the `n` weights in `theta`."""
    velocity, gradient = buffers[0], buffers[1]
    for step in range(start_step, stop_step):
        objective.load_next_batch()
        interval = step * len(log_likelihood_sums) // step_count
        log_likelihood_sums[interval] += objective.forward(theta)
        objective.backward(theta, gradient)
        _update_weights(theta[:n], velocity[:n], gradient[:n], prior_precision[:n], rate)


class SGDOptimizer(Optimizer):
    """SGD on the weights, with fixed noise and no early stopping. See `Optimizer`.

    Args:
        rate: The learning rate for the log-posterior, which is a sum over the rows.
    """

    def __init__(
        self,
        network: Network,
        objective: Objective,
        theta: Array,
        step_count: int,
        prior_precision: float | Array,
        rate: float,
    ) -> None:
        super().__init__(network, objective, theta, step_count, prior_precision, (), False)
        self._buffers = network.create_zeros(2, len(theta))
        self._settings = int(network.weight_count), float(rate)

    def _get_loop(self) -> tuple[Any, ...]:
        return _run_sgd_steps, self.theta, self._buffers, self.prior_precision, *self._settings
