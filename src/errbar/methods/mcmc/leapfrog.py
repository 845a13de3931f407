"""The leapfrog integrator, for both backends."""

from typing import NamedTuple

import numpy as np

from errbar.core.data import Data
from errbar.core.network import Network, Objective
from errbar.jit.cache import jitable
from errbar.jit.simd.fusion import fused
from errbar.likelihoods.base import Likelihood
from errbar.utils.arrays import Array

CHUNK_SIZE = 256

# Row indices of a trajectory's state. GRADIENT is the full-batch gradient of the log-likelihood,
# and SQUARES sums the squared gradient of the log-posterior over the trajectory.
THETA, MOMENTUM, GRADIENT, SQUARES, INVERSE_MASS, PRECISION, BATCH_GRADIENT = range(7)


@fused(updates=3)
def _start_step(
    theta: Array,
    momentum: Array,
    gradient: Array,
    inverse_mass: Array,
    precision: Array,
    step_size: Array,
) -> tuple[Array, ...]:
    """Take a half step in `momentum` and a full step in `theta`, and zero `gradient`."""
    momentum = momentum + 0.5 * step_size * (gradient - precision * theta)
    return theta + step_size * inverse_mass * momentum, momentum, 0 * gradient


@fused(updates=1)
def _add_batch_gradient(gradient: Array, batch_gradient: Array, fraction: Array) -> Array:
    return gradient + fraction * batch_gradient


@fused(updates=2)
def _finalize_step(
    momentum: Array, squares: Array, theta: Array, gradient: Array, precision: Array, size: Array
) -> tuple[Array, ...]:
    """Take the second half of a step of `size` in `momentum`, and update `squares`."""
    gradient = gradient - precision * theta
    return momentum + 0.5 * size * gradient, squares + gradient * gradient


@jitable
def _run_leapfrog_steps(
    objective: Objective,
    start_batch: int,
    stop_batch: int,
    state: Array,
    log_likelihood: np.ndarray,
    step_size: float,
) -> None:
    """Integrate `state` with `step_size`, and write the final `log_likelihood[0]`.

    A leapfrog step is one pass over the data. `start_batch` and `stop_batch` count batches, so that
    an interrupt is handled within a pass.
    """
    theta, momentum, gradient = state[THETA], state[MOMENTUM], state[GRADIENT]
    precision, batch_count = state[PRECISION], objective.batches_per_epoch
    for batch in range(start_batch, stop_batch):
        if batch % batch_count == 0:
            _start_step(theta, momentum, gradient, state[INVERSE_MASS], precision, step_size)
            log_likelihood[0] = 0.0
        objective.load_next_batch()
        log_likelihood[0] += objective.forward(theta) / batch_count
        objective.backward(theta, state[BATCH_GRADIENT])
        _add_batch_gradient(gradient, state[BATCH_GRADIENT], 1 / batch_count)
        if (batch + 1) % batch_count == 0:
            _finalize_step(momentum, state[SQUARES], theta, gradient, precision, step_size)


class Position(NamedTuple):
    """A value of theta, with the log-likelihood and its gradient there, in float64."""

    theta: np.ndarray
    log_likelihood: float
    gradient: np.ndarray


class LeapfrogIntegrator:
    """Hamiltonian dynamics on all rows, with a Gaussian prior and a diagonal mass.

    Args:
        network: The network whose weights are integrated.
        likelihood: The likelihood of the targets.
        data: The training rows.
        rng: The generator of the backend's objective.
    """

    def __init__(
        self, network: Network, likelihood: Likelihood, data: Data, rng: np.random.Generator
    ) -> None:
        self._network = network
        self._objective = network.create_objective(likelihood, data, CHUNK_SIZE, rng, shuffle=False)
        size = network.weight_count + likelihood.noise_parameter_count
        self._state = network.asarray(np.zeros((BATCH_GRADIENT + 1, size)))

    def evaluate_position(self, theta: np.ndarray) -> Position:
        """Return the log-likelihood and its gradient at `theta`. This overwrites the state."""
        zeros = np.zeros_like(theta)
        self.load_state(Position(theta, 0.0, zeros), zeros, zeros, zeros)
        return self.run_steps(0.0, 1)[0]

    def load_state(
        self,
        position: Position,
        momentum: np.ndarray,
        inverse_mass: np.ndarray,
        precision: np.ndarray,
    ) -> None:
        """Start a trajectory. An entry of theta whose `inverse_mass` is 0 stays constant."""
        rows = position.theta, momentum, position.gradient, 0 * momentum, inverse_mass, precision
        self._state[:BATCH_GRADIENT] = self._network.asarray(np.array(rows))

    def run_steps(
        self, step_size: float, step_count: int
    ) -> tuple[Position, np.ndarray, np.ndarray]:
        """Extend the trajectory; return its position, momentum and sum of squared gradients."""
        batch_count, log_likelihood = step_count * self._objective.batches_per_epoch, np.zeros(1)
        arguments = self._state, log_likelihood, step_size
        self._objective.run(_run_leapfrog_steps, 0, batch_count, *arguments)
        rows = self._network.to_numpy(self._state[:INVERSE_MASS]).astype(float)
        position = Position(rows[THETA], float(log_likelihood[0]), rows[GRADIENT])
        return position, rows[MOMENTUM], rows[SQUARES]
