"""Improved variational online Newton, or IVON (Shen et al., 2024).

Independent Gaussian weights q = N(m, σ²) maximize the evidence lower bound by natural gradients.
With ĝ the minibatch gradient of the mean loss at a sample θ of q, δ the prior precision over the
row count and λ the effective sample size, a step is

    ĥ = ĝ·(θ − m)/σ²
    g ← β₁·g + (1 − β₁)·ĝ
    h ← β₂·h + (1 − β₂)·ĥ + ½(1 − β₂)²·(h − ĥ)²/(h + δ)
    m ← m − α·clip((g/(1 − β₁ᵗ) + δ·m)/(h + δ), ξ)
    σ² = 1/(λ·(h + δ))

The code works on sums over the N rows, so its `precision` is N·(h + δ).
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from errbar.core.data import Data
from errbar.core.network import Network, Objective
from errbar.jit.cache import jitable
from errbar.jit.simd.fusion import fused
from errbar.likelihoods.base import Likelihood
from errbar.methods.base import Method
from errbar.methods.variational.posterior import MeanFieldGaussian
from errbar.serialization.registry import stored
from errbar.training.adam import FIRST_MOMENT_DECAY, apply_adam_step, compute_adam_rate
from errbar.training.noise import replace_noise_scales
from errbar.training.optimizer import Optimizer, initialize_theta, require_finite
from errbar.training.schedules import get_default_learning_rate, limit_sample_count, plan_training
from errbar.utils.arrays import Array, get_namespace
from errbar.utils.limits import check_limit
from errbar.utils.validation import is_positive_number

DEFAULT_DRAW_COUNT = 64
DEFAULT_LEARNING_RATE, DEEP_LEARNING_RATE = 0.1, 1.0
"""A deep network has a short run, and its curvature is far below h₀."""
WARMUP_FRACTION = 0.05
MIN_INITIAL_HESSIAN, MAX_INITIAL_GAIN = 0.1, 0.2
"""The default h₀ is at least 0.1, and keeps the initial σ·√fan-in below 0.2."""
HESSIAN_TIME_CONSTANT_COUNT, MAX_HESSIAN_RATE = 3, 1e-3
"""By default h averages over a third of the run, and over at least 1,000 steps."""


@stored("ivon")
@dataclass(frozen=True, kw_only=True)
class IVON(Method):
    """Mean-field variational inference at about the cost of Adam.

    Attributes:
        epochs: The number of epochs. Default None: derived from the row count and the network.
        batch_size: The rows per step. Default None: 32, rising to 256 with the row count.
        learning_rate: The peak of α/(h₀ + δ), with warm-up and cosine decay. Default None: 0.1,
            or 1 for a deep module with the default `clip_radius`.
        initial_hessian: h₀. Default None: 25 · fan-in / λ for the widest layer, and at least 0.1.
        hessian_decay: β₂. Default None: 1 − 3/steps, and at least 0.999.
        clip_radius: ξ; inf for no clipping. Default None: α·ξ is Adam's default peak rate.
        effective_sample_size: λ; a larger value narrows q. Default None: the row count.
        prior_std: The prior std of every weight. Default None: min(1, 10/√fan-in).
        noise: The noise std, in the units of the network's outputs. Default None: learned.
        draws: The networks in a prediction. Default None: 64, fewer for a very large network.
    """

    name = "ivon"
    title = "improved variational online Newton"

    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    initial_hessian: float | None = None
    hessian_decay: float | None = None
    clip_radius: float | None = None
    effective_sample_size: float | None = None
    prior_std: float | None = None
    noise: float | None = None
    draws: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.validate_counts("epochs", "batch_size", "draws")
        self.validate_positive("learning_rate", "initial_hessian", "effective_sample_size")
        self.validate_positive("prior_std", "noise")
        decay, radius = self.hessian_decay, self.clip_radius
        is_valid = decay is None or (is_positive_number(decay) and decay <= 1)
        self.validate_setting("hessian_decay", is_valid, "above 0 and at most 1")
        is_valid = radius in (None, math.inf) or is_positive_number(radius)
        self.validate_setting("clip_radius", is_valid, "a positive number or inf")

    @property
    def has_explicit_noise(self) -> bool:
        return self.noise is not None

    def fit(
        self, network: Network, likelihood: Likelihood, data: Data, rng: np.random.Generator
    ) -> MeanFieldGaussian:
        check_limit("model bytes", 4 * (self.draws or 1) * network.weight_count, "the set of draws")
        is_valid = self.noise is None or likelihood.noise_scale_count > 0
        self.validate_setting("noise", is_valid, f"None with the {likelihood.name} likelihood")
        plan = plan_training(network, data.row_count, self.epochs, self.batch_size, effort=0.7)
        objective = network.create_objective(likelihood, data, plan.batch_size, rng)
        theta, step_count = initialize_theta(network, likelihood, rng), plan.count_steps(objective)
        if self.noise is not None:
            scales = np.full(likelihood.noise_scale_count, float(self.noise))
            theta = replace_noise_scales(network, likelihood, theta, scales)
        config = self._build_config(network, data.row_count, step_count)
        optimizer = IVONOptimizer(network, objective, theta, step_count, config)
        if self.noise is not None:
            optimizer.freeze_noise(likelihood.noise_scale_count)
        optimizer.run_until(step_count)
        std = optimizer.compute_std()
        require_finite(std)
        return MeanFieldGaussian(
            network,
            likelihood,
            theta,
            std,
            int(self.draws or limit_sample_count(network, DEFAULT_DRAW_COUNT)),
            seed=int(rng.integers(2**31)),
            diagnostics={"epochs": int(plan.epochs), "batch_size": int(plan.batch_size)},
            history=optimizer.compute_loss_history(data.row_count),
        )

    def _build_config(self, network: Network, row_count: int, step_count: int) -> "IVONConfig":
        """Return the constants of a run, with defaults for the settings that are None."""
        adam_rate = get_default_learning_rate(network)
        fan_in = max(block.column_count for block in network.blocks)
        sample_size = self.effective_sample_size or row_count
        prior_precision = (self.prior_std or min(1.0, 10 / math.sqrt(fan_in))) ** -2
        default_hessian = max(MIN_INITIAL_HESSIAN, fan_in / MAX_INITIAL_GAIN**2 / sample_size)
        precision = row_count * (self.initial_hessian or default_hessian) + prior_precision
        is_clipped_deep = network.is_deep and self.clip_radius is None
        default_rate = DEEP_LEARNING_RATE if is_clipped_deep else DEFAULT_LEARNING_RATE
        rate = (self.learning_rate or default_rate) * precision / row_count
        default_decay = 1 - min(HESSIAN_TIME_CONSTANT_COUNT / step_count, MAX_HESSIAN_RATE)
        return IVONConfig(
            weight_count=int(network.weight_count),
            prior_precision=float(prior_precision),
            initial_precision=float(precision),
            temperature=row_count / sample_size,
            peak_rate=float(rate),
            hessian_rate=1.0 - (self.hessian_decay or default_decay),
            clip_radius=float(self.clip_radius or adam_rate / rate),
            noise_rate=adam_rate,
        )


class IVONConfig(NamedTuple):
    """The constants of one run, for sums over the N rows.

    Attributes:
        weight_count: The number of weights; the noise parameters follow them.
        prior_precision: N·δ.
        initial_precision: N·(h₀ + δ).
        temperature: N/λ.
        peak_rate: The maximum of α.
        hessian_rate: 1 − β₂.
        clip_radius: ξ.
        noise_rate: Adam's peak rate for the noise parameters.
    """

    weight_count: int
    prior_precision: float
    initial_precision: float
    temperature: float
    peak_rate: float
    hessian_rate: float
    clip_radius: float
    noise_rate: float


class IVONOptimizer(Optimizer):
    """One run of IVON, with the constants `config`, on the mean `theta`."""

    def __init__(
        self,
        network: Network,
        objective: Objective,
        theta: Array,
        step_count: int,
        config: IVONConfig,
    ) -> None:
        self._config, self._buffers = config, network.create_zeros(5, len(theta))
        self._buffers[1, : config.weight_count] = config.initial_precision
        precision = self._buffers[1]
        super().__init__(network, objective, theta, step_count, config.prior_precision, [precision])

    def freeze_noise(self, count: int) -> None:
        """Keep the first `count` noise parameters constant, by an infinite second moment."""
        self._buffers[1, self._config.weight_count :][:count] = math.inf

    def compute_std(self) -> Array:
        """Return σ, shaped like theta and 0 for the noise parameters."""
        size, std = self._config.weight_count, get_namespace(self.theta).zeros_like(self.theta)
        std[:size] = (self._config.temperature / self._buffers[1, :size]) ** 0.5
        return std

    def _get_loop(self) -> tuple[Any, ...]:
        return _run_ivon_steps, self.theta, self._buffers, self._config


@fused(writes=1)
def _sample_weights(mean: Array, precision: Array, normal: Array, temperature: Array) -> Array:
    return mean + normal * get_namespace(mean).sqrt(temperature / precision)


@fused(updates=3)
def _update_weights(
    mean: Array,
    momentum: Array,
    precision: Array,
    gradient: Array,
    normal: Array,
    prior_precision: Array,
    temperature: Array,
    hessian_rate: Array,
    rate: Array,
    debias_factor: Array,
    clip_radius: Array,
) -> tuple[Array, Array, Array]:
    """Take one step, given the log-likelihood's `gradient` at `_sample_weights(..., normal)`."""
    xp = get_namespace(mean)
    estimate = prior_precision - gradient * normal * xp.sqrt(precision / temperature)
    change = hessian_rate * (estimate - precision)
    precision = precision + change + 0.5 * change * change / precision
    momentum = FIRST_MOMENT_DECAY * momentum + (1 - FIRST_MOMENT_DECAY) * gradient
    direction = (debias_factor * momentum - prior_precision * mean) / precision
    return mean + rate * xp.clip(direction, -clip_radius, clip_radius), momentum, precision


@fused(writes=1)
def _copy_noise(noise: Array) -> Array:
    return noise


_update_noise = fused(updates=3)(apply_adam_step)


@jitable
def _run_ivon_steps(
    objective: Objective,
    start_step: int,
    stop_step: int,
    mean: Array,
    buffers: Array,
    config: IVONConfig,
    step_count: int,
    log_likelihood_sums: np.ndarray,
) -> None:
    """Run steps on `mean`. For the noise, `buffers[1]` is Adam's second moment."""
    n, has_noise = config.weight_count, len(mean) > config.weight_count
    momentum, precision, gradient = buffers[0], buffers[1], buffers[2]
    theta, normal = buffers[3], buffers[4, :n]
    for step in range(start_step, stop_step):
        objective.load_next_batch()
        objective.fill_normal(normal)
        _sample_weights(theta[:n], mean[:n], precision[:n], normal, config.temperature)
        if has_noise:
            _copy_noise(theta[n:], mean[n:])
        interval = step * len(log_likelihood_sums) // step_count
        log_likelihood_sums[interval] += objective.forward(theta)
        objective.backward(theta, gradient)
        warmup = min((step + 1) / (WARMUP_FRACTION * step_count), 1.0)
        _update_weights(
            mean[:n],
            momentum[:n],
            precision[:n],
            gradient[:n],
            normal,
            config.prior_precision,
            config.temperature,
            config.hessian_rate,
            config.peak_rate * warmup * 0.5 * (1 + math.cos(math.pi * step / step_count)),
            1 / (1 - FIRST_MOMENT_DECAY ** (step + 1.0)),
            config.clip_radius,
        )
        if has_noise:
            noise_rate = compute_adam_rate(config.noise_rate, step, step_count)
            _update_noise(mean[n:], momentum[n:], precision[n:], gradient[n:], noise_rate)
