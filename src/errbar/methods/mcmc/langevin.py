"""Stochastic-gradient Langevin dynamics with momentum, or SGHMC (Chen, Fox and Guestrin, 2014).

With g the minibatch gradient of the log-posterior, ξ standard normal and γ the friction:

    v ← (1 − γ)(v + h·g) + √(1 − (1 − γ)²)·ξ,    θ ← θ + h·v

Each weight has its own step, h = step_size / √(running mean of g² + prior precision), and Gibbs
steps sample the prior precisions.
"""

import math
from dataclasses import dataclass

import numpy as np

from errbar.core.data import Data
from errbar.core.network import Network
from errbar.core.posterior import Samples
from errbar.likelihoods.base import Likelihood
from errbar.methods.mcmc.base import MCMCMethod
from errbar.methods.mcmc.convergence import summarize_chains
from errbar.methods.mcmc.history import build_history
from errbar.methods.mcmc.langevin_chain import LangevinChain, run_chains
from errbar.serialization.registry import stored
from errbar.training.monitor import get_validation_data
from errbar.training.priors import FixedPrior, HierarchicalPrior
from errbar.training.schedules import limit_sample_count, plan_training

BATCH_SIZE = 128
"""Larger than Adam's: minibatch noise raises the chain's temperature and widens its intervals."""
PRIOR_SIGNAL_VARIANCE = 6.0


@stored("langevin")
@dataclass(frozen=True, kw_only=True)
class Langevin(MCMCMethod):
    """Stochastic-gradient MCMC with several chains.

    Attributes:
        chains: The number of independent chains. Default 4.
        prior_std: The prior std of every weight. Default None: inferred for each group of weights.
        noise: The noise std, in the units of the network's outputs. Default None: inferred.
        draws: The samples to keep per chain. Default None: 50, fewer for a very large network.
        epochs: The epochs per chain, including the warm start. Default None: derived from the row
            count and the network.
        batch_size: The rows per step. Default None: 128.
        step_size: The maximum step size; a chain that diverges reduces it. Default 0.04.
        friction: γ, above 0 and at most 1. Default 0.02.
    """

    name = "langevin"
    title = "stochastic-gradient MCMC chains"

    draws: int | None = None
    epochs: int | None = None
    batch_size: int | None = None
    step_size: float = LangevinChain.step_size
    friction: float = LangevinChain.friction

    def __post_init__(self) -> None:
        super().__post_init__()
        self.validate_counts("draws", "epochs", "batch_size")
        self.validate_positive("step_size", "friction")
        self.validate_setting("friction", self.friction <= 1, "at most 1")

    def fit(
        self, network: Network, likelihood: Likelihood, data: Data, rng: np.random.Generator
    ) -> Samples:
        self.validate_noise(likelihood)
        batch_size = self.batch_size or BATCH_SIZE
        plan = plan_training(network, data.row_count, self.epochs, batch_size, effort=0.75)
        draws = self.draws or math.ceil(limit_sample_count(network, 50 * self.chains) / self.chains)
        prior = (
            HierarchicalPrior.from_network(network, PRIOR_SIGNAL_VARIANCE)
            if self.prior_std is None
            else FixedPrior(network.weight_count, self.prior_std)
        )
        early_stopping = self.epochs is None and get_validation_data() is None
        step_size, friction = self.step_size, self.friction
        chain = LangevinChain(
            network,
            likelihood,
            data,
            prior,
            plan,
            draws,
            early_stopping,
            step_size,
            friction,
            noise=self.noise,
        )
        traces, diagnostics = run_chains([chain] * self.chains, rng)
        thetas = network.asarray(np.concatenate([trace.thetas for trace in traces]))
        convergence = summarize_chains(np.array([trace.log_likelihoods for trace in traces]))
        diagnostics = {
            "chains": int(self.chains),
            "epochs": plan.epochs,
            **diagnostics,
            **convergence,
        }
        history = build_history([trace.curve for trace in traces], data.row_count)
        return Samples(network, likelihood, thetas, diagnostics=diagnostics, history=history)
