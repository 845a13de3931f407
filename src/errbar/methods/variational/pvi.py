"""Practical variational inference (Graves, 2011; Kingma, Salimans and Welling, 2015).

Independent Gaussian weights q = N(μ, σ²) maximize

    E_q[log p(D | θ)] − λ·KL(q ‖ prior),

with the KL in closed form and counted once per epoch. The expectation is estimated by local
reparameterization, which samples each row's activations: z = x·μᵀ + ε·√(x²·σ²ᵀ).
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from errbar.core.data import Data
from errbar.core.network import Network, Objective
from errbar.jit.cache import jitable
from errbar.jit.simd.fusion import fused
from errbar.likelihoods.base import Likelihood
from errbar.methods.variational.base import DEFAULT_PRESET, PAPER_PRESET, VariationalMethod
from errbar.methods.variational.posterior import MeanFieldGaussian
from errbar.methods.variational.state import (
    GRADS,
    MEAN,
    SCRATCH,
    STD,
    LoopConfig,
    compute_kl_weight,
    record_bound,
    update_state,
)
from errbar.serialization.registry import stored
from errbar.training.schedules import TrainingPlan, plan_training
from errbar.utils.arrays import Array, get_namespace


@stored("pvi")
@dataclass(frozen=True, kw_only=True)
class PVI(VariationalMethod):
    """Practical variational inference with a mean-field Gaussian posterior.

    Attributes:
        train_by: What training samples: "activations" (default), or "weights", which has more
            gradient noise but is exact in convolutions.
        predict_by: What prediction samples: fixed "weights" (default), or each row's "activations".
        batch_size: The rows per step; it does not change the objective. Default None: 32, rising
            to 256 with the row count.
        epochs: The number of epochs. Default None: derived from the row count and the network.
        learning_rate: Adam's peak rate. Default None: 0.01, less for wide or pretrained networks.
        learning_rate_decay: Whether the rate decays to 0. Default None: True.
        prior: "fixed"; "refitted" to each layer's weights during training; or "ard", which also
            refits the first layer for each input. Default None: selected together with
            `kl_weight`, or "fixed" where that is not selected.
        prior_std: The prior std, initially if it is refitted. Default None: min(1, 10/√fan-in).
        noise: The noise std, in the units of the network's outputs. Default None: learned.
        kl_weight: λ. Default None: selected on validation rows, or 0.7 if `epochs` is set; but 1
            if `prior_std` or `ceiling` is set or there is no hidden layer.
        warmup_fraction: The part of the run in which λ and `ceiling` rise. Default None: 0.5.
        ceiling: The maximum ratio of σ to the prior std. Default None: no limit.
        calibration: Whether the validation rows that select `kl_weight` also select factors on σ
            and on a learned constant noise. Default None: True.
        preset: "default", or "paper" for the published algorithm. Default "default".
        draws: The networks, or stochastic passes, in a prediction. Default None: 100.
        prune: Zero the weights whose |μ|/σ is below this value. Default None: no pruning.
    """

    name = "pvi"
    title = "practical variational inference"
    bound_name = "elbo"
    # The papers leave the optimizer's schedule open.
    presets: ClassVar = {
        "default": DEFAULT_PRESET,
        "paper": PAPER_PRESET | {"learning_rate_decay": True},
    }

    train_by: str = "activations"
    predict_by: str = "weights"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.validate_choice("train_by", "activations", "weights")
        self.validate_choice("predict_by", "activations", "weights")

    def fit(
        self, network: Network, likelihood: Likelihood, data: Data, rng: np.random.Generator
    ) -> MeanFieldGaussian:
        posterior = super().fit(network, likelihood, data, rng)
        return replace(posterior, sample_activations=self.predict_by == "activations")

    def _plan_training(self, network: Network, row_count: int) -> TrainingPlan:
        return plan_training(network, row_count, self.epochs, self.batch_size, effort=0.25)

    def _get_loop(self) -> tuple[Any, ...]:
        return _run_pvi_steps, self.train_by == "activations"


@fused(writes=1)
def _to_variance(std: Array) -> Array:
    return std * std


@fused(writes=1)
def _to_std(variance: Array) -> Array:
    return get_namespace(variance).sqrt(variance)


@fused(writes=1)
def _sample_weights(mean: Array, variance: Array, normal: Array) -> Array:
    return mean + get_namespace(variance).sqrt(variance) * normal


@fused(writes=1)
def _compute_vjp(gradient: Array, variance: Array, normal: Array) -> Array:
    """Return the gradient of `variance`, given the `gradient` of `_sample_weights`."""
    return 0.5 * gradient * normal / get_namespace(variance).sqrt(variance)


@jitable
def _run_pvi_steps(
    objective: Objective,
    start_step: int,
    stop_step: int,
    state: Array,
    config: LoopConfig,
    history: np.ndarray,
    samples_activations: bool,
) -> None:
    n, size = config.parameter_count, config.weight_count
    mean, std, variance = state[MEAN, :n], state[STD, :n], state[SCRATCH + 2, :n]
    grad_mean, grad_variance = state[GRADS, :n], state[GRADS + 1, :n]
    theta, normal = state[SCRATCH, :n], state[SCRATCH + 1, :n]
    if start_step == 0:
        _to_variance(variance, std)
    for step in range(start_step, stop_step):
        objective.load_next_batch()
        if samples_activations:
            log_likelihood = objective.forward_local(mean, variance)
            objective.backward_local(mean, variance, grad_mean, grad_variance)
        else:
            objective.fill_normal(normal)
            _sample_weights(theta, mean, variance, normal)
            log_likelihood = objective.forward(theta)
            objective.backward(theta, grad_mean)
            _compute_vjp(grad_variance[:size], grad_mean[:size], variance[:size], normal[:size])
        record_bound(history, state, config, step, log_likelihood, False)
        kl_weight = compute_kl_weight(config, step)
        update_state(state, config, step, variance, (2.0, kl_weight, kl_weight))
    _to_std(std, variance)
