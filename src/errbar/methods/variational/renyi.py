"""Variational Rényi inference (Li and Turner, 2016).

Independent Gaussian weights q maximize, over K weight vectors θ_k sampled from q,

    [logsumexp((1 − α)·log w) − log K] / (1 − α),
    log w_k = (N/B)·log p(batch | θ_k) + λ·(log p(θ_k) − log q(θ_k)).

The gradient is that of each log w_k, weighted by softmax((1 − α)·log w). The softmax is computed
online, so no sample's weight vector or gradient is stored.
"""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np

from errbar.core.network import Network, Objective
from errbar.jit.cache import jitable
from errbar.jit.simd.fusion import fused
from errbar.methods.variational.base import DEFAULT_PRESET, PAPER_PRESET, VariationalMethod
from errbar.methods.variational.state import (
    GRADS,
    MEAN,
    PRECISION,
    SCRATCH,
    STD,
    LoopConfig,
    compute_kl_weight,
    record_bound,
    update_state,
)
from errbar.serialization.registry import stored
from errbar.training.schedules import TrainingPlan, get_default_batch_size, plan_training
from errbar.utils.arrays import Array

NEGLIGIBLE_LOG_WEIGHT = -9.0
LATE_START_FRACTION, MIN_LATE_START_BATCH_COUNT = 0.8, 16
"""The `elbo_fraction` that validation tries, where an epoch has more than this many batches."""
MAX_EXPONENT = 1e30
"""Replaces |1 − α| = ∞. The softmax then selects one sample, with no special case."""


@stored("renyi")
@dataclass(frozen=True, kw_only=True)
class Renyi(VariationalMethod):
    """Variational Rényi inference with a mean-field Gaussian posterior.

    Attributes:
        alpha: The order of the divergence. Default 0.5. 1 gives the evidence lower bound and 0 the
            importance-weighted bound; -inf uses only the best sample and inf only the worst.
        samples: K, the number of weight samples per step. Default None: 10.
        skip_negligible: Whether a sample whose weight is below e⁻⁹ of the largest so far skips its
            backward pass. Default None: True.
        elbo_fraction: The initial part of the run that maximizes the evidence lower bound instead.
            Default None: 0, or 0.8 if validation on a large table selects it.
        batch_size: The rows per step. For α < 1, smaller batches bias σ upwards. Default None: 64,
            rising to 512 with the row count.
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

    name = "renyi"
    title = "variational Rényi inference"
    bound_name = "renyi_bound"
    presets: ClassVar = {
        "default": DEFAULT_PRESET | {"samples": 10, "skip_negligible": True},
        "paper": PAPER_PRESET
        | {
            "samples": 100,
            "skip_negligible": False,
            "epochs": 500,
            "batch_size": 32,
            "learning_rate": 1e-3,
        },
    }

    alpha: float = 0.5
    samples: int | None = None
    skip_negligible: bool | None = None
    elbo_fraction: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        is_valid = isinstance(self.alpha, Real) and not math.isnan(self.alpha)
        self.validate_setting("alpha", is_valid, "a number, inf or -inf")
        self.validate_counts("samples")
        self.validate_switches("skip_negligible")
        self._validate_fraction("elbo_fraction")

    @property
    def _sample_count(self) -> int:
        return int(self.samples or self.presets[self.preset]["samples"])

    def _plan_training(self, network: Network, row_count: int) -> TrainingPlan:
        batch_size = self.batch_size or 2 * get_default_batch_size(row_count)
        effort = 2.5 / self._sample_count
        return plan_training(network, row_count, self.epochs, batch_size, effort)

    def _get_loop(self) -> tuple[Any, ...]:
        exponent = max(-MAX_EXPONENT, min(1 - float(self.alpha), MAX_EXPONENT))
        min_relative_score = NEGLIGIBLE_LOG_WEIGHT if self.skip_negligible else -math.inf
        settings = exponent, min_relative_score, float(self.elbo_fraction or 0)
        return _run_renyi_steps, *settings, np.empty(self._sample_count)

    def _list_variants(self, plan: TrainingPlan, row_count: int) -> list[Self]:
        # With little noise, the best of K samples hides Adam's jitter, so σ grows and μ stalls.
        is_selected = self.elbo_fraction is None and self.alpha < 1
        is_selected = is_selected and row_count > MIN_LATE_START_BATCH_COUNT * plan.batch_size
        return [replace(self, elbo_fraction=LATE_START_FRACTION)] if is_selected else []

    def _get_variant_settings(self) -> dict[str, float]:
        return {"elbo_fraction": float(self.elbo_fraction or 0)}


@fused(writes=1)
def _sample_weights(mean: Array, std: Array, normal: Array, precision: Array) -> tuple[Array, ...]:
    """Return θ, and log p(θ) − log q(θ) without the terms that all samples share."""
    theta = mean + std * normal
    return theta, 0.5 * (normal * normal - precision * theta * theta)


@fused(updates=2)
def _accumulate_gradients(
    grad_mean: Array,
    grad_std: Array,
    gradient: Array,
    theta: Array,
    normal: Array,
    precision: Array,
    kl_weight: Array,
    fraction: Array,
) -> tuple[Array, Array]:
    """Add one sample, with weight `fraction`, to the running means `grad_mean` and `grad_std`."""
    term = fraction * (gradient - kl_weight * precision * theta)
    return (1 - fraction) * grad_mean + term, (1 - fraction) * grad_std + term * normal


@jitable
def _estimate_bound(log_weights: np.ndarray, exponent: float) -> float:
    """Return `compute_renyi_bound(log_weights, 1 - exponent)` without allocating an array."""
    extremum, total = log_weights[0], 0.0
    for log_weight in log_weights:
        total += log_weight
        if exponent * (log_weight - extremum) > 0:
            extremum = log_weight
    if exponent == 0:
        return total / len(log_weights)
    total = 0.0
    for log_weight in log_weights:
        score = exponent * (log_weight - extremum)
        total += math.exp(score) if score > NEGLIGIBLE_LOG_WEIGHT else 0.0
    return extremum + math.log(total / len(log_weights)) / exponent


@jitable
def _run_renyi_steps(
    objective: Objective,
    start_step: int,
    stop_step: int,
    state: Array,
    config: LoopConfig,
    history: np.ndarray,
    exponent: float,
    min_relative_score: float,
    elbo_fraction: float,
    log_weights: np.ndarray,
) -> None:
    n, size = config.parameter_count, config.weight_count
    mean, std, precision = state[MEAN, :n], state[STD, :n], state[PRECISION, :n]
    grad_mean, grad_std = state[GRADS, :n], state[GRADS + 1, :n]
    theta, normal, gradient = state[SCRATCH, :n], state[SCRATCH + 1, :n], state[SCRATCH + 2, :n]
    for step in range(start_step, stop_step):
        objective.load_next_batch()
        max_score, total_weight = -math.inf, 0.0
        kl_weight = compute_kl_weight(config, step)
        step_exponent = exponent if step >= elbo_fraction * config.step_count else 0.0
        for index in range(len(log_weights)):
            objective.fill_normal(normal[:size])
            log_ratio = float(_sample_weights(theta, mean, std, normal, precision))
            log_likelihood = float(objective.forward(theta))
            log_weights[index] = log_likelihood + log_ratio
            score = step_exponent * (log_likelihood + kl_weight * log_ratio)
            if score < max_score + min_relative_score:
                continue
            if score > max_score:
                max_score, total_weight = score, total_weight * math.exp(max_score - score)
            weight = math.exp(score - max_score)
            total_weight += weight
            fraction = weight / total_weight
            objective.backward(theta, gradient)
            _accumulate_gradients(
                grad_mean, grad_std, gradient, theta, normal, precision, kl_weight, fraction
            )
        record_bound(history, state, config, step, _estimate_bound(log_weights, exponent), True)
        # The gradients include the prior.
        update_state(state, config, step, std, (1.0, 0.0, kl_weight))
