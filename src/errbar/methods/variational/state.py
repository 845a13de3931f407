"""The training state of a mean-field Gaussian, and the Adam update that `pvi` and `renyi` share.

The state is one array with a row for each quantity. A training loop works on a *scale*, σ raised to
`scale_power`: the variance for `pvi` and the std for `renyi`.
"""

import math
from typing import NamedTuple

import numpy as np

from errbar.core.network import Network
from errbar.jit.cache import jitable
from errbar.jit.simd.fusion import fused
from errbar.training.adam import apply_adam_step, compute_adam_rate
from errbar.training.optimizer import NOISE_PRIOR_PRECISION
from errbar.utils.arrays import Array, get_namespace

INITIAL_LOG_STD_RATIO = -5.0

# Row indices. MEAN and LOG_STD are each followed by their two Adam moments. GRADS starts two
# rows, for the mean and the scale, and SCRATCH starts three.
MEAN, LOG_STD, STD, LOG_PRIOR_STD, PRECISION, GRADS, SCRATCH = 0, 3, 6, 7, 8, 9, 11


class LoopConfig(NamedTuple):
    """The constants of one run.

    Attributes:
        weight_count: The number of weights.
        parameter_count: The number of weights and noise parameters.
        step_count: The length of the run.
        peak_rate: Adam's initial learning rate.
        decay_step_count: The length of the rate's cosine decay; very large for no decay.
        kl_weight: λ after the warm-up.
        max_log_ratio: The limit on log(σ / prior σ) after the warm-up; infinite for no limit.
        warmup_step_count: The steps over which λ and the limit rise; at least 1.
        steps_per_record: The steps that each value of the history averages.
    """

    weight_count: int
    parameter_count: int
    step_count: int
    peak_rate: float
    decay_step_count: int
    kl_weight: float
    max_log_ratio: float
    warmup_step_count: float
    steps_per_record: int


def initialize_state(network: Network, theta: Array, prior_stds: list[float]) -> Array:
    """Return the state with mean `theta` and one prior std for each block of `network`."""
    # Padding to a multiple of 16 aligns every row with a cache line.
    state = network.create_zeros(SCRATCH + 3, -(-len(theta) // 16) * 16)
    state[MEAN, : len(theta)] = theta
    state[PRECISION] = NOISE_PRIOR_PRECISION
    for block, prior_std in zip(network.blocks, prior_stds, strict=True):
        state[PRECISION, block.span] = prior_std**-2
        state[LOG_PRIOR_STD, block.span] = math.log(prior_std)
        state[LOG_STD, block.span] = math.log(prior_std) + INITIAL_LOG_STD_RATIO
        state[STD, block.span] = prior_std * math.exp(INITIAL_LOG_STD_RATIO)
    return state


@fused(updates=3)
def _update_mean(
    mean: Array,
    momentum: Array,
    second_moment: Array,
    grad_mean: Array,
    precision: Array,
    prior_weight: Array,
    rate: Array,
) -> tuple[Array, ...]:
    return apply_adam_step(
        mean, momentum, second_moment, grad_mean - prior_weight * precision * mean, rate
    )


@fused(updates=4)
def _update_scale(
    scale: Array,
    log_std: Array,
    momentum: Array,
    second_moment: Array,
    grad_scale: Array,
    precision: Array,
    log_prior_std: Array,
    power: Array,
    prior_weight: Array,
    entropy_weight: Array,
    rate: Array,
    max_log_ratio: Array,
) -> tuple[Array, ...]:
    xp = get_namespace(scale)
    gradient = (power * grad_scale - prior_weight * precision) * scale + entropy_weight
    log_std, momentum, second_moment = apply_adam_step(
        log_std, momentum, second_moment, gradient, rate
    )
    log_std = xp.minimum(log_std, log_prior_std + max_log_ratio)
    return xp.exp(power * log_std), log_std, momentum, second_moment


@fused()
def _sum_kl_terms(
    mean: Array, log_std: Array, log_prior_std: Array, precision: Array
) -> tuple[Array, Array]:
    """Return the two terms of −KL(q ‖ prior): the one that is constant in θ, and the other."""
    variance = get_namespace(mean).exp(2 * log_std)
    return log_std - log_prior_std, 0.5 * (1 - precision * (mean * mean + variance))


@jitable
def record_bound(
    history: np.ndarray,
    state: Array,
    config: LoopConfig,
    step: int,
    value: float,
    includes_log_ratio: bool,
) -> None:
    """Average `value` into its entry of `history`, and add the KL terms at the entry's last step.

    Args:
        history: The bound for each interval of `config.steps_per_record` steps; initially zero.
        state: The training state.
        config: The constants of the run.
        step: The index of the step.
        value: The sampled part of the bound.
        includes_log_ratio: Whether `value` includes log p(θ) − log q(θ), less Σ log(σ / prior σ).
    """
    index, count = step // config.steps_per_record, step % config.steps_per_record + 1
    history[index] += value
    if count == config.steps_per_record or step + 1 == config.step_count:
        size = config.weight_count
        constant_term, quadratic_term = _sum_kl_terms(
            state[MEAN, :size],
            state[LOG_STD, :size],
            state[LOG_PRIOR_STD, :size],
            state[PRECISION, :size],
        )
        kl_terms = constant_term if includes_log_ratio else constant_term + quadratic_term
        history[index] = history[index] / count + kl_terms


@jitable
def _compute_warmup_progress(config: LoopConfig, step: int) -> float:
    return min(1.0, (step + 1) / config.warmup_step_count)


@jitable
def compute_kl_weight(config: LoopConfig, step: int) -> float:
    """Return λ at `step`, which rises linearly during the warm-up."""
    return config.kl_weight * _compute_warmup_progress(config, step)


@jitable
def update_state(
    state: Array, config: LoopConfig, step: int, scale: Array, coefficients: tuple[float, ...]
) -> None:
    """Take Adam step number `step` on μ and log σ.

    Args:
        state: The training state, with current gradients.
        config: The constants of the run.
        step: The index of the step.
        scale: σ raised to `scale_power`, which is updated in place.
        coefficients: `scale_power`; the weight of the closed-form E_q[log prior], which needs a
            power of 2, or 0 if the gradients include the prior; and the weight of the entropy.
    """
    scale_power, prior_weight, entropy_weight = coefficients
    n, size = config.parameter_count, config.weight_count
    rate = compute_adam_rate(config.peak_rate, step, config.decay_step_count)
    progress = _compute_warmup_progress(config, step)
    limit = INITIAL_LOG_STD_RATIO + progress * (config.max_log_ratio - INITIAL_LOG_STD_RATIO)
    mean, momentum, second_moment = state[MEAN, :n], state[MEAN + 1, :n], state[MEAN + 2, :n]
    gradient, precision = state[GRADS, :n], state[PRECISION, :n]
    _update_mean(mean, momentum, second_moment, gradient, precision, prior_weight, rate)
    _update_scale(
        scale[:size],
        state[LOG_STD, :size],
        state[LOG_STD + 1, :size],
        state[LOG_STD + 2, :size],
        state[GRADS + 1, :size],
        precision[:size],
        state[LOG_PRIOR_STD, :size],
        scale_power,
        prior_weight,
        entropy_weight,
        rate,
        limit,
    )
