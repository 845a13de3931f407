"""Hamiltonian Monte Carlo (Neal, 1996), on all weights of a network or on a linear model.

With momentum r ~ N(0, M), full-batch leapfrog steps integrate the Hamiltonian

    H(θ, r) = −log p(D | θ) − log p(θ | τ) + ½·rᵀM⁻¹r,

and a Metropolis step accepts the proposal with probability min(1, exp(−ΔH)). Between trajectories a
Gibbs step samples the prior precisions τ. The diagonal mass M is τ plus the likelihood's curvature;
warm-up adapts that curvature, the step size and the trajectory length.
"""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from errbar.core.data import ArrayData, Data
from errbar.core.network import Network
from errbar.core.posterior import Posterior, Samples
from errbar.errors import DivergedError
from errbar.likelihoods.base import Likelihood
from errbar.methods.base import ModelConfig
from errbar.methods.mcmc.adaptation import MIN_LEAPFROG_STEPS, run_warmup
from errbar.methods.mcmc.base import MCMCMethod
from errbar.methods.mcmc.convergence import summarize_chains
from errbar.methods.mcmc.history import build_history
from errbar.methods.mcmc.hmc_chain import HMCChain
from errbar.methods.mcmc.hmc_trace import MONITORED_ROW_COUNT, HMCTrace, run_sampling
from errbar.methods.mcmc.initialization import initialize_chain
from errbar.methods.mcmc.leapfrog import CHUNK_SIZE
from errbar.methods.mcmc.smoothing import SmoothedSamples
from errbar.serialization.registry import stored
from errbar.training.optimizer import AdamOptimizer
from errbar.training.priors import FixedPrior, HierarchicalPrior
from errbar.training.schedules import (
    compute_time_budget,
    estimate_step_seconds,
    limit_sample_count,
    plan_training,
)
from errbar.utils.limits import check_limit
from errbar.utils.parallel import parallel_map

MAX_ROTATED_COLUMN_COUNT = 2048
MIN_BUDGET_SECONDS = 30.0
"""The cost model's time for a network with hidden layers, which small data needs to converge."""
MAX_MEDIAN_R_HAT, MAX_R_HAT = 1.05, 1.1
MAX_DIVERGENT_FRACTION = 0.05

logger = logging.getLogger(__name__)


class RunLengths(NamedTuple):
    """The trajectory counts of each chain, and the mean or maximum steps of a trajectory."""

    warmup: int
    samples: int
    leapfrog_steps: int


@stored("hmc")
@dataclass(frozen=True, kw_only=True)
class HMC(MCMCMethod):
    """Hamiltonian Monte Carlo on all weights of a network.

    Attributes:
        chains: The number of independent chains, which run in parallel. Default 4.
        prior_std: The prior std of every weight. Default None: inferred for each group of weights.
        noise: The noise std, in the units of the network's outputs. Default None: inferred.
        warmup: The adaptation trajectories per chain. Default None: 30 to 250.
        samples: The trajectories per chain after warm-up. Default None: 30 to 750.
        leapfrog_steps: The mean trajectory length. Default None: tuned in warm-up, up to a
            maximum of 4 to 1,000 from the time budget.
        draws: The number of evenly spaced samples to keep, over all chains. Default None: 200.
        target_acceptance: The mean acceptance probability that sets the step size. Default 0.8.
        smoothing: Whether to smooth the predictive mixture of a table's nonlinear regression.
            Default None: only if `prior_std` is None.
    """

    name = "hmc"
    title = "Hamiltonian Monte Carlo on the whole network"
    effort: ClassVar[float] = 20.0
    default_draws: ClassVar[int] = 200

    warmup: int | None = None
    samples: int | None = None
    leapfrog_steps: int | None = None
    draws: int | None = None
    target_acceptance: float = 0.8
    smoothing: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.validate_counts("warmup", "samples", "leapfrog_steps", "draws")
        self.validate_positive("target_acceptance")
        self.validate_setting("target_acceptance", self.target_acceptance < 1, "below 1")
        self.validate_setting("smoothing", isinstance(self.smoothing, bool | None), "a boolean")

    def fit(
        self, network: Network, likelihood: Likelihood, data: Data, rng: np.random.Generator
    ) -> Samples:
        self.validate_noise(likelihood)
        warmup, samples, leapfrog_steps = self.choose_lengths(network, data.row_count)
        draws = self.draws or limit_sample_count(network, self.default_draws)
        chain_draws = min(math.ceil(draws / self.chains), samples)
        check_limit(
            "model bytes", 4 * chain_draws * self.chains * network.weight_count, "the set of draws"
        )
        tunes_length = self.leapfrog_steps is None
        monitored_inputs = next(data.iter_batches(MONITORED_ROW_COUNT))[0]

        def run_chain(rng: np.random.Generator) -> HMCTrace:
            chain = self._create_chain(network, likelihood, data, rng)
            settings = run_warmup(
                chain, warmup, self.target_acceptance, leapfrog_steps, tunes_length
            )
            return run_sampling(chain, settings, samples, chain_draws, monitored_inputs)

        traces = parallel_map(run_chain, rng.spawn(self.chains))
        acceptance = float(np.mean([trace.acceptance for trace in traces]))
        if acceptance < 0.01:
            raise DivergedError(f"{self.name}: the acceptance rate is below 1%; raise warmup.")
        diagnostics: dict[str, Any] = {
            **summarize_chains(np.stack([trace.monitored for trace in traces])),
            "divergences": sum(trace.divergence_count for trace in traces),
            "acceptance": acceptance,
            "step_size": [trace.step_size for trace in traces],
            "chains": int(self.chains),
            "warmup": warmup,
            "samples": samples,
            "leapfrog_steps": round(np.mean([trace.leapfrog_steps for trace in traces])),
        }
        self._log_convergence_warnings(diagnostics)
        thetas = network.asarray(np.concatenate([trace.thetas for trace in traces]))
        history = build_history([trace.curve for trace in traces], data.row_count)
        return Samples(network, likelihood, thetas, diagnostics=diagnostics, history=history)

    def fit_table(
        self, rows: ArrayData, config: ModelConfig, rng: np.random.Generator
    ) -> Posterior:
        """Fit, and smooth a nonlinear regression, whose noise can be far below the sample std."""
        samples = super().fit_table(rows, config, rng)
        smoothing = self.prior_std is None if self.smoothing is None else self.smoothing
        if (
            not smoothing
            or not samples.likelihood.standardizes_targets
            or config.hidden_layer_sizes == ()
        ):
            return samples
        return SmoothedSamples(**vars(samples))

    def choose_lengths(self, network: Network, row_count: int) -> RunLengths:
        """Return `warmup`, `samples` and `leapfrog_steps`, from the time budget where None."""
        # A linear model's posterior is nearly Gaussian, so a short run converges.
        is_linear = len(network.blocks) == 1
        seconds = compute_time_budget(network, row_count, self.effort)
        seconds = seconds if is_linear else max(seconds, MIN_BUDGET_SECONDS)
        chunk_seconds = estimate_step_seconds(network, min(row_count, CHUNK_SIZE))
        gradient_count = seconds / (math.ceil(row_count / CHUNK_SIZE) * chunk_seconds) / 4
        warmup = samples = min(max(round(gradient_count / 32), 30), 150)
        # Add trajectories while each still has about 10 steps, or 350 with hidden layers.
        gradients_per_sample, max_samples = (16, 150) if is_linear else (470, 750)
        samples = max(samples, min(round(gradient_count / gradients_per_sample), max_samples))
        warmup = max(warmup, samples // 3)
        steps = max(round(gradient_count / (warmup + samples)), MIN_LEAPFROG_STEPS)
        steps = self.leapfrog_steps or min(steps, 16 if is_linear else 1000)
        return RunLengths(int(self.warmup or warmup), int(self.samples or samples), int(steps))

    def _create_chain(
        self, network: Network, likelihood: Likelihood, data: Data, rng: np.random.Generator
    ) -> HMCChain:
        """Return a chain that a short run of Adam has moved near a mode."""
        plan = plan_training(network, data.row_count, None, None, self.effort / 100)
        objective = network.create_objective(likelihood, data, plan.batch_size, rng)
        theta, fixed_indices = initialize_chain(network, likelihood, self.noise, rng)
        # Input-dependent noise collapses onto single rows unless Adam uses a narrow prior.
        std = min(self.prior_std or 0.5, 0.18 if likelihood.has_input_dependent_noise else math.inf)
        optimizer = AdamOptimizer(network, objective, theta, plan.count_steps(objective), std**-2)
        optimizer.freeze_parameters(fixed_indices)
        optimizer.run_until(optimizer.step_count)
        prior = (
            HierarchicalPrior.from_network(network)
            if self.prior_std is None
            else FixedPrior(network.weight_count, self.prior_std)
        )
        initial_theta = network.to_numpy(theta).astype(float)
        return HMCChain(network, likelihood, data, prior, initial_theta, fixed_indices, rng)

    def _log_convergence_warnings(self, diagnostics: dict[str, Any]) -> None:
        median, worst = diagnostics.get("median_r_hat", 1), diagnostics.get("r_hat", 1)
        if median > MAX_MEDIAN_R_HAT or worst > MAX_R_HAT:
            logger.warning(
                "%s has not converged: R-hat of the predictions has median %.2f and maximum %.2f "
                "(limits %g and %g). Raise warmup=%d, samples=%d and leapfrog_steps=%d.",
                *(self.name, median, worst, MAX_MEDIAN_R_HAT, MAX_R_HAT),
                *(diagnostics[key] for key in RunLengths._fields),
            )
        trajectory_count = self.chains * diagnostics["samples"]
        if diagnostics["divergences"] > MAX_DIVERGENT_FRACTION * trajectory_count:
            logger.warning(
                "%s: %d of %d trajectories diverged. Raise target_acceptance=%g or warmup=%d.",
                *(self.name, diagnostics["divergences"], trajectory_count),
                *(self.target_acceptance, diagnostics["warmup"]),
            )


@stored("hmc-linear")
@dataclass(frozen=True, kw_only=True)
class LinearHMC(HMC):
    """Hamiltonian Monte Carlo on a linear model of a table. `hidden_layer_sizes` is ignored.

    Attributes:
        chains: The number of independent chains, which run in parallel. Default 4.
        prior_std: The prior std of every weight. Default None: inferred for each group of weights.
        noise: The noise std, in the units of the model's outputs. Default None: inferred.
        warmup: The adaptation trajectories per chain. Default None: 30 to 150.
        samples: The trajectories per chain after warm-up. Default None: 30 to 150.
        leapfrog_steps: The mean trajectory length. Default None: tuned in warm-up, from 4 to 16.
        draws: The number of evenly spaced samples to keep, over all chains. Default None: 100.
        target_acceptance: The mean acceptance probability that sets the step size. Default 0.8.
        smoothing: Ignored, since a linear model is never smoothed.
    """

    name = "hmc-linear"
    title = "Bayesian linear model by Hamiltonian Monte Carlo"
    supports_modules = False
    effort: ClassVar[float] = 0.5
    default_draws: ClassVar[int] = 100

    def fit_table(
        self, rows: ArrayData, config: ModelConfig, rng: np.random.Generator
    ) -> Posterior:
        """Sample along the inputs' principal axes, where a diagonal mass suits collinear columns.

        The prior is isotropic, so rotating the samples back is exact.
        """
        config = replace(config, hidden_layer_sizes=())
        if rows.x.shape[1] > MAX_ROTATED_COLUMN_COUNT:
            return super().fit_table(rows, config, rng)
        subset = rows.x[:: math.ceil(rows.row_count / 10_000)].astype(float)
        axes = np.linalg.eigh(subset.T @ subset)[1].astype(rows.x.dtype)
        posterior = super().fit_table(replace(rows, x=rows.x @ axes), config, rng)
        assert isinstance(posterior, Samples)
        coefficients = posterior.network.blocks[0].get_matrix(posterior.thetas)[..., :-1]
        coefficients[...] = coefficients @ axes.T
        return posterior
