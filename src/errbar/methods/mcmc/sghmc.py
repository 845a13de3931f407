"""Preconditioned SGHMC steps, with a Gibbs step on the prior precisions before each round."""

import math

import numpy as np

from errbar.core.network import Network, Objective
from errbar.errors import DivergedError
from errbar.jit.cache import jitable
from errbar.jit.simd.fusion import fused
from errbar.training.monitor import RunReporter
from errbar.training.optimizer import AdamOptimizer
from errbar.training.priors import GaussianPrior
from errbar.utils.arrays import Array, get_namespace

MIN_WINDOW_LENGTH = 200
"""The minimum number of steps over which the preconditioner averages squared gradients."""
GRADIENT_CLIP_FACTOR = 20.0
"""Gradients are clipped at this multiple of their running RMS, to limit the effect of outliers."""
STEPS_PER_ROUND = 100
MAX_RESTART_COUNT = 20
DEEP_WARMUP_STEPS = 500
"""A deep network's step size rises over this many steps. Its warm start interpolates the rows, so
the preconditioner starts far too small, and a full step would overheat the chain."""


@fused(updates=3)
def _apply_baoab(
    theta: Array,
    velocity: Array,
    second_moment: Array,
    gradient: Array,
    precision: Array,
    normal: Array,
    step_size: Array,
    decay: Array,
    noise_std: Array,
    moment_rate: Array,
) -> tuple[Array, ...]:
    """Take one BAOAB step (Leimkuhler and Matthews, 2013), and sum the squared velocities."""
    xp = get_namespace(theta)
    scale = xp.sqrt(second_moment + precision)
    gradient = xp.clip(gradient, -GRADIENT_CLIP_FACTOR * scale, GRADIENT_CLIP_FACTOR * scale)
    second_moment = (1 - moment_rate) * second_moment + moment_rate * gradient * gradient
    step = step_size / scale
    undamped = velocity + step * (gradient - precision * theta)
    velocity = decay * undamped + noise_std * normal
    return theta + 0.5 * step * (undamped + velocity), velocity, second_moment, undamped * undamped


@jitable
def _run_sghmc_steps(
    objective: Objective,
    start_step: int,
    stop_step: int,
    state: Array,
    precision: Array,
    scratch: Array,
    step_size: float,
    friction: float,
    window_length: int,
    totals: Array,
) -> None:
    """Update `state`, and add the log-likelihoods and the squared velocities to `totals`."""
    theta, velocity, moment = state[0], state[1], state[2]
    gradient, normal = scratch[0], scratch[1]
    decay, rate = 1 - friction, 1 / window_length
    noise_std = math.sqrt(1 - decay * decay)
    for _ in range(start_step, stop_step):
        objective.load_next_batch()
        totals[0] += objective.forward(theta)
        objective.backward(theta, gradient)
        objective.fill_normal(normal)
        totals[1] += _apply_baoab(
            theta, velocity, moment, gradient, precision, normal, step_size, decay, noise_std, rate
        )


class SGHMCSampler:
    """A running chain. A round that diverges is rolled back and repeated at half the step size.

    Args:
        network: The network whose weights are sampled.
        objective: The log-likelihood on minibatches.
        prior: The prior whose precisions are sampled.
        optimizer: The warm start, which supplies the initial theta and preconditioner.
        step_size: The maximum step size.
        friction: The fraction of the velocity that each step discards.
        rng: The generator of the Gibbs steps.
        step_count: The planned length of the chain, for progress reports. Default 0: unknown.

    Attributes:
        curve: For each round so far, the epoch at its end and its mean log-likelihood.
    """

    def __init__(
        self,
        network: Network,
        objective: Objective,
        prior: GaussianPrior,
        optimizer: AdamOptimizer,
        step_size: float,
        friction: float,
        rng: np.random.Generator,
        step_count: int = 0,
    ) -> None:
        self.reporter = RunReporter.from_objective(objective, step_count)
        self.network, self.objective, self.prior, self.rng = network, objective, prior, rng
        self.max_step_size = self.step_size = float(step_size)
        self.friction, self.precision = float(friction), optimizer.prior_precision
        self.state, self.checkpoint, self.scratch = (
            network.create_zeros(rows, len(optimizer.theta)) for rows in (3, 3, 2)
        )
        self.state[0], self.state[2] = optimizer.theta, optimizer.mean_square_gradient
        self.window_length, self.restart_count = MIN_WINDOW_LENGTH, 0
        self.completed_step_count = 0
        self.epoch = optimizer.current_step / objective.batches_per_epoch
        self.curve: list[tuple[float, float]] = []
        # The mean squared velocity is 1 in equilibrium, and fluctuates more with fewer weights.
        self.max_kinetic_temperature = 2 + 20 / math.sqrt(len(optimizer.theta))

    @property
    def theta(self) -> np.ndarray:
        """The current position. It may share memory with the state."""
        return self.network.to_numpy(self.state[0])

    def release_parameters(self, indices: list[int], gradient_rms: float) -> None:
        """Unfreeze `theta[indices]`, with `gradient_rms` as the initial preconditioner."""
        self.state[2, indices] = gradient_rms**2

    def extend_window(self, remaining_steps: int) -> None:
        """Average the preconditioner over 5% of `remaining_steps`; fast adaptation causes bias."""
        self.window_length = max(remaining_steps // 20, MIN_WINDOW_LENGTH)

    def run_steps(self, step_count: int) -> float:
        """Run `step_count` steps in rounds of about 100, and return their mean log-likelihood."""
        round_count = max(round(step_count / STEPS_PER_ROUND), 1)
        lengths = np.diff(np.linspace(0, step_count, round_count + 1).astype(int)).tolist()
        return sum(length / step_count * self._run_round(length) for length in lengths if length)

    def _run_round(self, step_count: int) -> float:
        size, state = self.network.weight_count, self.state
        self.precision[:size] = self.prior.sample_precision(state[0, :size], self.rng)
        self.checkpoint[...] = state
        progress = (self.completed_step_count + step_count) / DEEP_WARMUP_STEPS
        warmup = min(progress, 1.0) if self.network.is_deep else 1.0
        for _ in range(MAX_RESTART_COUNT):
            arrays, totals = (state, self.precision, self.scratch), np.zeros(2)
            settings = warmup * self.step_size, self.friction, self.window_length
            self.objective.run(_run_sghmc_steps, 0, step_count, *arrays, *settings, totals)
            log_likelihood, temperature = totals / step_count / (1, state.shape[1])
            if math.isfinite(log_likelihood) and temperature < self.max_kinetic_temperature:
                self.step_size = min(1.02 * self.step_size, self.max_step_size)
                self.completed_step_count += step_count
                self.epoch += step_count / self.objective.batches_per_epoch
                self.curve.append((self.epoch, log_likelihood))
                self.reporter.report_epoch(self.epoch, log_likelihood)
                return log_likelihood
            state[...] = self.checkpoint
            state[1] = 0
            self.step_size, self.restart_count = self.step_size / 2, self.restart_count + 1
        raise DivergedError(
            f"A Langevin chain diverges even at step_size={self.step_size:.1g}; check the data."
        )
