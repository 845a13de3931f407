"""MAP training with online tuning of the prior and the noise (Immer et al., 2021)."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from errbar.core.data import Data
from errbar.core.network import Network, Objective
from errbar.likelihoods.base import Likelihood
from errbar.training.gradient import FullBatchGradient
from errbar.training.marginal_likelihood import EvidenceTuner, MAPEstimate
from errbar.training.optimizer import AdamOptimizer
from errbar.training.schedules import estimate_step_seconds, plan_training
from errbar.training.tuning_plan import limit_tuning_cost, plan_tuning
from errbar.utils.arrays import Array

MAX_NEWTON_STEP_COUNT = 10
# A default run stops once it has reached both limits; longer runs measured no better.
STEP_LIMIT, EPOCH_LIMIT = 20_000, 1000
# Fractions of the run. Tuning starts after the network has fitted the signal under a weak prior.
TUNING_START, TUNING_END = 0.1, 0.9
# The minimum of input-dependent noise starts at 0.5, and changes by at most a factor of 300.
INITIAL_MIN_NOISE_STD, MIN_NOISE_STD_RANGE = 0.5, 300.0


class MAPTrainingConfig(NamedTuple):
    """The settings of `train_map`.

    Attributes:
        epochs: The number of epochs; None derives it from the time budget.
        batch_size: The batch size; None derives it from the row count.
        learning_rate: Adam's peak rate; None derives it from the network.
        effort: Multiplies the time budget. Default 1.
        dropout_rate: The dropout rate of the hidden units. Default 0.
        decay_factor: The fraction of the tuned prior precision that training uses. Default 1.
        noise_floor: Whether input-dependent noise has a tuned lower bound. Default True.
    """

    epochs: int | None
    batch_size: int | None
    learning_rate: float | None
    effort: float = 1.0
    dropout_rate: float = 0.0
    decay_factor: float = 1.0
    noise_floor: bool = True


class TrainingRun(NamedTuple):
    """The result of `train_map`.

    Attributes:
        tuner: The tuner, with the likelihood as trained.
        theta: The mode.
        prior: Each block's prior precision; None if it is unknown.
        loss_history: "epoch" and "loss", from `AdamOptimizer.compute_loss_history`.
        log_evidences: The log marginal likelihood by the epoch of each tuning round.
        tuning_rows: The rows on which the run was tuned; None without training.
    """

    tuner: EvidenceTuner
    theta: Array
    prior: tuple[float, ...] | None
    loss_history: dict[str, np.ndarray]
    log_evidences: dict[float, float]
    tuning_rows: Data | None = None

    def maximize_evidence(
        self, data: Data, rng: np.random.Generator, *, subsample: bool = False
    ) -> MAPEstimate:
        """Tune the hyperparameters at the mode, and attach the history of the run.

        Its log marginal likelihood is interpolated linearly between the tuning rounds. With
        `subsample`, the `tuning_rows` represent all rows of `data`.
        """
        tuner, rows = self.tuner, data
        if subsample and self.tuning_rows is not None:
            tuner, rows = limit_tuning_cost(tuner), self.tuning_rows
        multiplier = data.row_count / rows.row_count
        estimate = tuner.maximize_evidence(self.theta, rows, rng, self.prior, multiplier)
        history = dict(self.loss_history)
        if self.log_evidences:
            epochs = history["epoch"]
            points = self.log_evidences | {epochs[-1]: estimate.log_evidence}
            history["log_marginal_likelihood"] = np.interp(epochs, [*points], [*points.values()])
        return estimate._replace(history=history)


def train_map(
    tuner: EvidenceTuner,
    theta: Array,
    data: Data,
    rng: np.random.Generator,
    config: MAPTrainingConfig,
) -> TrainingRun:
    """Train `tuner.network` on `data`, from `theta` to a mode of the posterior."""
    network, likelihood, row_count = tuner.network, tuner.likelihood, data.row_count
    plan = plan_training(network, row_count, config.epochs, config.batch_size, config.effort)

    def build_objective(bounded: Likelihood) -> Objective:
        return network.create_objective(
            bounded, data, plan.batch_size, rng, dropout=config.dropout_rate
        )

    min_std = INITIAL_MIN_NOISE_STD
    if config.noise_floor:
        tuner = replace(tuner, likelihood=likelihood.with_min_noise_std(min_std))
    objective = build_objective(tuner.likelihood)
    step_count = plan.count_steps(objective)
    if config.epochs is None:
        step_count = min(step_count, max(STEP_LIMIT, EPOCH_LIMIT * objective.batches_per_epoch))
    initial_prior = tuner.fixed_prior or _choose_initial_prior(network, likelihood, row_count)
    prior = (initial_prior,) * len(network.blocks)
    theta = network.asarray(tuner.apply_fixed_noise(theta))
    optimizer = AdamOptimizer(
        network, objective, theta, step_count, initial_prior, config.learning_rate
    )
    noise_span = slice(network.weight_count, network.weight_count + likelihood.noise_scale_count)
    if tuner.fixed_noise is not None:
        optimizer.freeze_parameters(noise_span)
    training_seconds = step_count * estimate_step_seconds(network, plan.batch_size)
    tuning_count, subset_size = plan_tuning(tuner, row_count, training_seconds)
    subset = data.split(subset_size, rng)[1] if subset_size < row_count else data
    log_evidences = {}
    for progress in np.linspace(TUNING_START, TUNING_END, tuning_count):
        optimizer.run_until(math.ceil(progress * step_count))
        if optimizer.run.is_stopped:
            break
        estimate = limit_tuning_cost(tuner).tune_hyperparameters(
            theta, subset, rng, prior, row_count / subset.row_count
        )
        prior = estimate.precision.prior
        log_evidences[optimizer.current_step / objective.batches_per_epoch] = estimate.log_evidence
        for block, tuned in zip(network.blocks, prior, strict=True):
            optimizer.prior_precision[block.span] = tuner.fixed_prior or tuned * config.decay_factor
        scales = tuner.estimate_noise_scales(estimate, subset, rng)
        theta[noise_span] = estimate.build_theta(scales)[noise_span]
        optimizer.freeze_parameters(noise_span)
        if likelihood.has_input_dependent_noise and config.noise_floor:
            # After an abrupt decrease, gradients exceed Adam's second moment and training diverges.
            ratio = MIN_NOISE_STD_RANGE ** (1 / tuning_count)
            min_std = min(max(_estimate_min_noise_std(estimate), min_std / ratio), min_std * ratio)
            tuner = replace(tuner, likelihood=likelihood.with_min_noise_std(min_std))
            optimizer.objective = build_objective(tuner.likelihood)
    optimizer.run_until(step_count)
    loss_history, has_dropout = optimizer.compute_loss_history(row_count), config.dropout_rate > 0
    network.update_statistics(theta, data, rng, loss_history["epoch"][-1], dropout=has_dropout)
    if optimizer.run.best_likelihood is not None:
        tuner = replace(tuner, likelihood=optimizer.run.best_likelihood)
    elif len(network.blocks) == 1 and not (has_dropout or optimizer.run.is_stopped):
        theta, prior = _refine_linear_model(tuner, theta, data, rng, prior)
    return TrainingRun(tuner, theta, prior, loss_history, log_evidences, subset)


def _refine_linear_model(
    tuner: EvidenceTuner,
    theta: Array,
    data: Data,
    rng: np.random.Generator,
    prior: tuple[float, ...],
) -> tuple[Array, tuple[float, ...]]:
    """Take Newton steps from `theta`, because Adam converges slowly on collinear inputs."""
    size = tuner.network.weight_count
    compute_gradient = FullBatchGradient(tuner.network, tuner.likelihood, data, rng)
    for _ in range(MAX_NEWTON_STEP_COUNT):
        estimate = tuner.maximize_evidence(theta, data, rng, prior)
        theta, precision, prior = estimate.theta, estimate.precision, estimate.precision.prior
        log_likelihood, gradient = compute_gradient(theta)
        whitened = precision.multiply_root_transpose((gradient - prior[0] * theta)[None, :size])
        proposal = tuner.network.asarray(theta)
        proposal[:size] += precision.multiply_root(whitened)[0]
        norm_increase = float((proposal[:size] ** 2 - theta[:size] ** 2).sum())
        improvement = compute_gradient(proposal)[0] - log_likelihood - prior[0] * norm_increase / 2
        if improvement > 0:
            theta = proposal
        if not improvement > 1e-4:
            break
    return theta, prior


def _choose_initial_prior(network: Network, likelihood: Likelihood, row_count: int) -> float:
    """Return a prior precision of 1, or more for regression with more weights than `row_count`.

    The evidence would count their residual initialization as signal and overestimate the noise.
    """
    if network.pretrained or likelihood.task != "regression":
        return 1.0
    return max(min(network.weight_count / row_count, row_count / 10), 1.0)


def _estimate_min_noise_std(estimate: MAPEstimate) -> float:
    """Return the lower bound on input-dependent noise: the residual std times √leverage.

    Without it the likelihood is unbounded: the network can interpolate a row with zero noise.
    """
    row_count, _, rss = estimate.statistics
    return math.sqrt(rss.min() / row_count / (1 - estimate.leverage)) * math.sqrt(estimate.leverage)
