"""Optimizers of the log-likelihood plus a Gaussian log-prior: their base class, and Adam."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from errbar.core.network import Network, Objective
from errbar.errors import DivergedError
from errbar.jit.cache import jitable
from errbar.jit.simd.fusion import fused
from errbar.likelihoods.base import Likelihood
from errbar.training.adam import SECOND_MOMENT_DECAY, apply_adam_step, compute_adam_rate
from errbar.training.monitor import MonitoredRun
from errbar.training.schedules import get_default_learning_rate
from errbar.utils.arrays import Array, get_namespace

NOISE_PRIOR_PRECISION = 0.01
"""The prior precision of the raw noise parameters, which is weak enough to be negligible."""
MAX_HISTORY_LENGTH = 200


def initialize_theta(
    network: Network, likelihood: Likelihood, rng: np.random.Generator, reinitialize: bool = False
) -> Array:
    """Return the initial weights and noise parameters. `reinitialize` ignores pretraining."""
    weights = network.initialize_weights(rng, reinitialize=reinitialize)
    noise, scales = likelihood.initial_noise, network.initial_noise_scales
    if scales is not None:
        noise[: len(scales)] = likelihood.to_raw_scale(scales)
    theta = network.create_zeros(len(weights) + len(noise))
    theta[: len(weights)], theta[len(weights) :] = weights, network.asarray(noise)
    return theta


def require_finite(theta: Array) -> None:
    """Raise `DivergedError` if `theta` contains NaN or infinity."""
    if not get_namespace(theta).all(get_namespace(theta).isfinite(theta)):
        raise DivergedError("Training diverged to non-finite weights; lower learning_rate.")


@fused(updates=3)
def _update_theta(
    theta: Array,
    momentum: Array,
    second_moment: Array,
    gradient: Array,
    prior_precision: Array,
    prior_mean: Array,
    rate: Array,
) -> tuple[Array, Array, Array]:
    gradient = gradient - prior_precision * (theta - prior_mean)
    return apply_adam_step(theta, momentum, second_moment, gradient, rate)


@jitable
def _run_adam_steps(
    objective: Objective,
    start_step: int,
    stop_step: int,
    theta: Array,
    buffers: Array,
    prior_precision: Array,
    prior_mean: Array,
    peak_rate: float,
    step_count: int,
    log_likelihood_sums: np.ndarray,
) -> None:
    momentum, second_moment, gradient = buffers[0], buffers[1], buffers[2]
    for step in range(start_step, stop_step):
        objective.load_next_batch()
        interval = step * len(log_likelihood_sums) // step_count
        log_likelihood_sums[interval] += objective.forward(theta)
        objective.backward(theta, gradient)
        rate = compute_adam_rate(peak_rate, step, step_count)
        _update_theta(theta, momentum, second_moment, gradient, prior_precision, prior_mean, rate)


class Optimizer(ABC):
    """One run of minibatch steps, with its loss history. Attributes may change between calls.

    Args:
        network: The network to train.
        objective: The log-likelihood on minibatches.
        theta: The initial weights and noise parameters, which are updated in place.
        step_count: The length of the run.
        prior_precision: A scalar, or one value for each weight, (network.weight_count,).
        extra_results: Other arrays that early stopping restores with `theta`; none by default.
        early_stopping: Whether validation rows may end the run; True by default.

    Attributes:
        run: The progress of the run.
    """

    def __init__(
        self,
        network: Network,
        objective: Objective,
        theta: Array,
        step_count: int,
        prior_precision: float | Array,
        extra_results: Sequence[Array] = (),
        early_stopping: bool = True,
    ) -> None:
        self.objective, self.theta, self.step_count = objective, theta, int(step_count)
        self.prior_precision = network.create_zeros(len(theta))
        self.prior_precision[: network.weight_count] = prior_precision
        self.prior_precision[network.weight_count :] = NOISE_PRIOR_PRECISION
        count = min(max(self.step_count // objective.batches_per_epoch, 1), MAX_HISTORY_LENGTH)
        self._log_likelihood_sums = sums = np.zeros(count)
        self._stops = -(-np.arange(count + 1) * self.step_count // count)
        lengths, results = np.diff(self._stops), [theta, *extra_results]
        self.run = MonitoredRun(
            network,
            objective,
            self._stops[1:],
            lambda index: sums[index] / lengths[index],
            results,
            early_stopping,
        )

    @property
    def current_step(self) -> int:
        return self.run.current_step

    @abstractmethod
    def _get_loop(self) -> tuple[Any, ...]:
        """Return the loop and its arguments, which `step_count` and the history's sums follow."""

    def compute_loss_history(self, row_count: int) -> dict[str, np.ndarray]:
        """Return "epoch" and "loss" of a completed run, for at most 200 intervals of steps.

        The loss is the minibatches' negative log-likelihood per row, for `row_count` training rows.
        """
        loss = np.nan_to_num(-self._log_likelihood_sums / (np.diff(self._stops) * row_count))
        epochs = self._stops[1:] / self.objective.batches_per_epoch
        return self.run.trim_history({"epoch": epochs, "loss": loss})

    def run_until(self, step: int) -> None:
        """Run from `current_step` to `step`, and raise `DivergedError` if `theta` is not finite."""
        loop, *state = self._get_loop()
        state += [self.step_count, self._log_likelihood_sums]
        self.run.run_until(int(step), self.objective, loop, *state)
        require_finite(self.theta)


class AdamOptimizer(Optimizer):
    """Adam with cosine decay. `Optimizer` documents the first arguments.

    Args:
        learning_rate: The peak rate. Default None: `get_default_learning_rate(network)`.
        prior_mean: A scalar, or an array shaped like `theta`. Default 0.
    """

    def __init__(
        self,
        network: Network,
        objective: Objective,
        theta: Array,
        step_count: int,
        prior_precision: float | Array,
        learning_rate: float | None = None,
        prior_mean: float | Array = 0.0,
    ) -> None:
        super().__init__(network, objective, theta, step_count, prior_precision)
        self.learning_rate = float(learning_rate or get_default_learning_rate(network))
        self.prior_mean, self._buffers = prior_mean, network.create_zeros(3, len(theta))

    @property
    def mean_square_gradient(self) -> Array:
        """Adam's bias-corrected second moment, shaped like `theta`."""
        return self._buffers[1] / (1 - SECOND_MOMENT_DECAY**self.current_step)

    def freeze_parameters(self, indices: slice | list[int]) -> None:
        """Stop updating `theta[indices]`, by setting Adam's second moment to infinity."""
        self._buffers[1, indices] = np.inf

    def _get_loop(self) -> tuple[Any, ...]:
        state = self.theta, self._buffers, self.prior_precision, self.prior_mean
        return _run_adam_steps, *state, self.learning_rate
