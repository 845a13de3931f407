"""One Langevin chain: an Adam warm start, a burn-in, and evenly spaced samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from errbar.core.data import Data
from errbar.core.network import Network, Objective
from errbar.core.posterior import Samples
from errbar.likelihoods.base import Likelihood
from errbar.likelihoods.missing import zero_missing
from errbar.methods.mcmc.initialization import initialize_chain
from errbar.methods.mcmc.sghmc import SGHMCSampler
from errbar.training.optimizer import AdamOptimizer
from errbar.training.priors import GaussianPrior
from errbar.training.schedules import TrainingPlan
from errbar.training.selection import VALIDATION_BATCH_SIZE, split_validation
from errbar.utils.parallel import parallel_map

WARM_START_FRACTION = 0.2
MIN_WARM_START_STEPS = 1000
WARM_START_PRIOR_FACTOR = 0.1
CHECKPOINT_FRACTIONS = np.geomspace(1 / 64, 1, 10)
MAX_UNVALIDATED_EPOCHS = 100
"""The maximum length of a warm start without validation rows."""
BURN_IN_FRACTION = 0.3
HOMOSCEDASTIC_FRACTION = 0.1
"""The fraction of the burn-in during which the noise stays independent of the input."""
HOLDOUT_DRAW_COUNT = 8
HOLDOUT_DRAW_FRACTION = 0.5
"""The last part of the burn-in, in which a chain with a holdout samples without those rows."""
SECOND_BURN_IN_FRACTION = 0.15
"""The fraction of the sampling steps in which a chain then adapts to the held-out rows."""


class LangevinTrace(NamedTuple):
    """The results of one chain.

    Attributes:
        thetas: The samples, (draws, parameters).
        log_likelihoods: For each sample, the mean over the steps since the previous one, (draws,).
        curve: The epoch and the mean log-likelihood of each round of steps, (rounds, 2).
        step_size: The final step size.
        restart_count: The number of rounds that were repeated with a smaller step size.
        holdout_thetas: Samples that do not depend on the held-out rows, (draws, parameters); empty
            without a holdout.
    """

    thetas: np.ndarray
    log_likelihoods: np.ndarray
    curve: np.ndarray
    step_size: float
    restart_count: int
    holdout_thetas: np.ndarray


@dataclass(frozen=True)
class LangevinChain:
    """The specification of a chain, without its random generator.

    Attributes:
        network: The network whose weights are sampled.
        likelihood: The likelihood, whose noise parameters are sampled too.
        data: The training rows. Sampling uses all of them.
        prior: The prior of the weights.
        plan: The batch size and the total length.
        draws: The number of samples to keep.
        early_stopping: Whether the warm start holds out validation rows, if `holdout` is None.
        step_size: The maximum step size. Default 0.04.
        friction: The fraction of the velocity that each step discards. Default 0.02.
        holdout: Training rows, and validation rows that select the end of the warm start. The
            chain uses those training rows until the end of its burn-in. Default None.
        noise: The fixed noise std. Default None: sampled.
    """

    network: Network
    likelihood: Likelihood
    data: Data
    prior: GaussianPrior
    plan: TrainingPlan
    draws: int
    early_stopping: bool
    step_size: float = 0.04
    friction: float = 0.02
    holdout: tuple[Data, Data] | None = None
    noise: float | None = None

    def run_sampling(self, rng: np.random.Generator) -> LangevinTrace:
        """Run the warm start, the burn-in and the sampling, with the generator `rng`."""
        objective = full_objective = self._create_objective(self.data, rng)
        step_count = self.plan.count_steps(objective)
        if self.holdout is not None:
            objective = self._create_objective(self.holdout[0], rng)
        # The noise starts homoscedastic; otherwise it would absorb signal not yet fitted.
        frozen = _get_noise_weight_indices(self.network, self.likelihood)
        min_steps = min(step_count // 2, MIN_WARM_START_STEPS)
        warm_start_steps = max(math.ceil(WARM_START_FRACTION * step_count), min_steps)
        optimizer = self._run_warm_start(warm_start_steps, objective, frozen, rng)
        remaining = step_count - optimizer.current_step
        sampling_steps = int((1 - BURN_IN_FRACTION) * remaining)
        second_burn_in_steps = int(SECOND_BURN_IN_FRACTION * sampling_steps) if self.holdout else 0
        thinning = min(max((sampling_steps - second_burn_in_steps) // self.draws, 1), remaining)
        draw_count = min(self.draws, max(remaining, 1))
        burn_in_steps = max(remaining - draw_count * thinning - second_burn_in_steps, 0)

        settings = self.step_size, self.friction, rng, step_count
        sampler = SGHMCSampler(self.network, objective, self.prior, optimizer, *settings)
        homoscedastic_steps = int(HOMOSCEDASTIC_FRACTION * burn_in_steps)
        sampler.run_steps(homoscedastic_steps)
        sampler.release_parameters(frozen, self.data.row_count / math.sqrt(self.plan.batch_size))
        holdout_draws = HOLDOUT_DRAW_COUNT if self.holdout else 0
        holdout_thinning = int(HOLDOUT_DRAW_FRACTION * burn_in_steps) // HOLDOUT_DRAW_COUNT
        sampler.run_steps(burn_in_steps - homoscedastic_steps - holdout_draws * holdout_thinning)
        holdout_thetas, _ = _collect_draws(sampler, holdout_draws, holdout_thinning)
        if self.holdout is not None:  # The curve's log-likelihoods are totals over all rows.
            ratio = self.data.row_count / self.holdout[0].row_count
            sampler.curve = [(epoch, ratio * total) for epoch, total in sampler.curve]
        sampler.objective = full_objective
        sampler.run_steps(second_burn_in_steps)
        sampler.extend_window(draw_count * thinning)
        return LangevinTrace(
            *_collect_draws(sampler, draw_count, thinning),
            np.array(sampler.curve),
            sampler.step_size,
            sampler.restart_count,
            holdout_thetas,
        )

    def _create_objective(self, data: Data, rng: np.random.Generator) -> Objective:
        return self.network.create_objective(self.likelihood, data, self.plan.batch_size, rng)

    def _run_warm_start(
        self, step_count: int, objective: Objective, frozen: list[int], rng: np.random.Generator
    ) -> AdamOptimizer:
        """Run Adam and keep the best checkpoint: a chain leaves an interpolating fit slowly."""
        network, likelihood = self.network, self.likelihood
        validation = None if self.holdout is None else self.holdout[1]
        if validation is None and self.early_stopping:
            training, validation = split_validation(self.data, rng)
            objective = self._create_objective(training, rng)
        elif validation is None:
            step_count = min(step_count, MAX_UNVALIDATED_EPOCHS * objective.batches_per_epoch)
        theta, fixed_indices = initialize_chain(network, likelihood, self.noise, rng)
        precision = network.asarray(WARM_START_PRIOR_FACTOR * self.prior.mean_precision)
        optimizer = AdamOptimizer(network, objective, theta, step_count, precision)
        theta[frozen] = 0.0
        optimizer.freeze_parameters(frozen + fixed_indices)
        if validation is None:
            optimizer.run_until(step_count)
            return optimizer
        best_theta, best_score = theta, -math.inf
        for step in np.unique(np.ceil(CHECKPOINT_FRACTIONS * step_count)):
            optimizer.run_until(step)
            score = _score_checkpoint(Samples(network, likelihood, theta[None]), validation)
            if score > best_score:
                best_theta, best_score = network.asarray(theta), score
        optimizer.theta = best_theta
        return optimizer


def run_chains(
    chains: Sequence[LangevinChain], rng: np.random.Generator
) -> tuple[list[LangevinTrace], dict[str, Any]]:
    """Run `chains` in parallel, with children of `rng`. Return their traces and diagnostics."""
    tasks = zip(chains, rng.spawn(len(chains)), strict=True)
    traces = parallel_map(lambda task: task[0].run_sampling(task[1]), tasks)
    step_sizes = [trace.step_size for trace in traces]
    return traces, {"step_sizes": step_sizes, "restarts": sum(t.restart_count for t in traces)}


def _collect_draws(
    sampler: SGHMCSampler, count: int, thinning: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return `count` thetas that are `thinning` steps apart, and their mean log-likelihoods."""
    thetas, log_likelihoods = [], []
    for _ in range(count):
        log_likelihoods.append(sampler.run_steps(thinning))
        thetas.append(sampler.theta.copy())
    return np.array(thetas), np.array(log_likelihoods)


def _score_checkpoint(checkpoint: Samples, data: Data) -> float:
    """Return the mean log-likelihood of `data` up to a constant, at the optimal Gaussian noise."""
    likelihood, total, count = checkpoint.likelihood, 0.0, 1e-30
    for x, y, weight in data.iter_batches(VALIDATION_BATCH_SIZE):
        if likelihood.has_identity_link:
            mean = likelihood.compute_mean(checkpoint.compute_outputs(x).values[0])
            terms = (zero_missing(mean - y, y) ** 2).sum(-1)
        else:
            terms = checkpoint.compute_log_density(x, y)
        total, count = total + float((terms * weight).sum()), count + float(weight.sum())
    return -0.5 * math.log(total + 1e-30) if likelihood.has_identity_link else total / count


def _get_noise_weight_indices(network: Network, likelihood: Likelihood) -> list[int]:
    """Return the indices of the last-layer weights that give one constant Gaussian when zero."""
    last = network.blocks[-1]
    has_scale_outputs = likelihood.has_input_dependent_noise
    if not has_scale_outputs or network.pretrained or last.row_count != likelihood.output_count:
        return []
    target_count = likelihood.target_count
    indices = np.arange(last.start, last.span.stop).reshape(last.row_count, last.column_count)
    indices = indices[: len(indices) - likelihood.gate_count]
    scales, shapes = indices[target_count : 2 * target_count, :-1], indices[2 * target_count :]
    return [*scales.ravel().tolist(), *shapes.ravel().tolist()]
