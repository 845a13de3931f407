"""The compiled loop over rows: propagate moments, backpropagate log Z, update the weights.

All weights are in one padded vector. The first hidden layer is vectorized over its units and every
later layer over its inputs, so neither few inputs nor a single output leave SIMD lanes unused. A
layer's bias input is an extra unit of the previous layer, with mean 1 and variance 0.
"""

import math
from typing import NamedTuple

import numpy as np

from errbar.jit.cache import jitable, kernel
from errbar.jit.simd.fusion import fused
from errbar.jit.simd.random import sample_uniform
from errbar.methods.pbp.moments import ReluMoments, compute_relu_moments, compute_relu_vjp
from errbar.methods.pbp.precisions import has_finite_variance, match_gamma, refine_prior
from errbar.utils.arrays import ZERO, Array, get_namespace

# The rows of `FilterState.unit_buffer`: moments before and after the ReLU, and gradients of log Z.
Z_MEAN, Z_VARIANCE, MEAN, VARIANCE, ACTIVE, DENSITY, GRAD_MEAN, GRAD_VARIANCE = range(8)
# The columns of `FilterState.layers`.
WEIGHT_OFFSET, UNIT_OFFSET, WIDTH, PADDED_WIDTH = range(4)


class FilterState(NamedTuple):
    """The arrays and settings that `filter_rows` reads and updates."""

    mean: np.ndarray
    variance: np.ndarray
    prior_precision: np.ndarray
    prior_precision_mean: np.ndarray
    """With `prior_precision`, the natural parameters of the prior."""
    sites: np.ndarray
    """See `refine_prior`. Empty if the prior is fixed."""
    weight_gamma: np.ndarray
    max_prior_variance: float
    skip_weak_weights: bool
    noise_gamma: np.ndarray
    """(targets, 4): shape and rate, then the prior's shape and rate."""
    layers: np.ndarray
    """A row for the inputs, one for each hidden layer, and one for the outputs."""
    unit_buffer: np.ndarray
    order: np.ndarray
    rng_state: np.ndarray
    cavity_interval: int
    retained_fraction: float
    """The fraction of the likelihood's natural parameters that each cavity step retains."""
    log_z_terms: np.ndarray
    """(epochs, 2): a sum s and a product p. An epoch's Σ log Z is (s + log p) / 2 + a constant."""


@kernel
def filter_rows(
    state: FilterState, x: np.ndarray, y: np.ndarray, weight: np.ndarray, start: int, stop: int
) -> None:
    """Run the row updates with step indices in [start, stop), shuffling once per epoch."""
    order, epoch = state.order, start // len(state.order)
    position, steps_until_cavity = start % len(order), -start % state.cavity_interval
    for _ in range(start, stop):
        swap_position = position + int(sample_uniform(state.rng_state) * (len(order) - position))
        row = order[swap_position]
        order[position], order[swap_position] = row, order[position]
        if steps_until_cavity == 0:
            steps_until_cavity = state.cavity_interval
            if state.retained_fraction < 1:
                _compute_cavity(state)
        steps_until_cavity -= 1
        _run_forward_pass(state, x[row])
        _observe_targets(state, y[row], weight[row], epoch)
        _run_backward_pass(state, x[row])
        position += 1
        if position == len(order):
            position, epoch = 0, epoch + 1
            refine_prior(
                state.mean,
                state.variance,
                state.prior_precision,
                state.sites,
                state.weight_gamma,
                state.max_prior_variance,
                state.skip_weak_weights,
            )


@fused(updates=2)
def _interpolate_to_prior(
    mean: Array,
    variance: Array,
    prior_precision: Array,
    prior_precision_mean: Array,
    removed_fraction: Array,
) -> tuple[Array, Array]:
    scaled_variance = removed_fraction * variance
    scale = 1 / (1 - removed_fraction + scaled_variance * prior_precision)
    new_mean, new_variance = (
        (mean - removed_fraction * mean + scaled_variance * prior_precision_mean) * scale,
        variance * scale,
    )
    xp, is_weight = get_namespace(mean), variance > 0  # Not padding, nor a constant unit's bias.
    return xp.where(is_weight, new_mean, mean), xp.where(is_weight, new_variance, variance)


@jitable
def _compute_cavity(state: FilterState) -> None:
    """Interpolate the natural parameters towards the prior's, as stochastic EP requires."""
    removed_fraction, gamma = 1 - state.retained_fraction, state.noise_gamma
    _interpolate_to_prior(
        state.mean,
        state.variance,
        state.prior_precision,
        state.prior_precision_mean,
        removed_fraction,
    )
    for k in range(len(gamma)):
        gamma[k, 0] += removed_fraction * (gamma[k, 2] - gamma[k, 0])
        gamma[k, 1] += removed_fraction * (gamma[k, 3] - gamma[k, 1])


@fused(writes=2)
def _copy_pair(unit_offset: Array, second: Array) -> tuple[Array, Array]:
    return unit_offset, second


@fused(updates=2)
def _add_input(
    z_mean: Array, z_variance: Array, mean: Array, variance: Array, value: Array
) -> tuple[Array, Array]:
    return z_mean + mean * value, z_variance + variance * (value * value)


@fused(writes=4)
def _write_relu_moments(z_mean: Array, z_variance: Array) -> ReluMoments:
    return compute_relu_moments(z_mean, z_variance)


@fused()
def _compute_unit_moments(
    mean: Array, variance: Array, input_mean: Array, input_variance: Array
) -> tuple[Array, Array]:
    return mean * input_mean, mean * mean * input_variance + variance * (
        input_mean * input_mean + input_variance
    )


@jitable
def _run_forward_pass(state: FilterState, x: np.ndarray) -> None:
    layers, unit_buffer, means, variances = (
        state.layers,
        state.unit_buffer,
        state.mean,
        state.variance,
    )
    if len(layers) == 2:
        for i in range(len(x)):
            unit_buffer[MEAN, i] = x[i]
    else:
        unit_offset, padded_width = layers[1, UNIT_OFFSET], layers[1, PADDED_WIDTH]
        z_mean = unit_buffer[Z_MEAN][unit_offset : unit_offset + padded_width]
        z_variance = unit_buffer[Z_VARIANCE][unit_offset:]
        _copy_pair(
            z_mean, z_variance, means[len(x) * padded_width :], variances[len(x) * padded_width :]
        )
        for i in range(len(x)):
            _add_input(
                z_mean, z_variance, means[i * padded_width :], variances[i * padded_width :], x[i]
            )
    for layer in range(min(2, len(layers) - 1), len(layers)):
        input_offset, padded_width = layers[layer - 1, UNIT_OFFSET], layers[layer - 1, PADDED_WIDTH]
        input_mean, input_variance = (
            unit_buffer[MEAN][input_offset : input_offset + padded_width],
            unit_buffer[VARIANCE][input_offset:],
        )
        if layer > 1:
            _write_relu_moments(
                input_mean,
                input_variance,
                unit_buffer[ACTIVE][input_offset:],
                unit_buffer[DENSITY][input_offset:],
                unit_buffer[Z_MEAN][input_offset:],
                unit_buffer[Z_VARIANCE][input_offset:],
            )
        for j in range(layers[layer, WIDTH]):
            offset, unit = (
                layers[layer, WEIGHT_OFFSET] + j * padded_width,
                layers[layer, UNIT_OFFSET] + j,
            )
            unit_buffer[Z_MEAN, unit], unit_buffer[Z_VARIANCE, unit] = _compute_unit_moments(
                means[offset : offset + padded_width],
                variances[offset:],
                input_mean,
                input_variance,
            )


@jitable
def _observe_targets(state: FilterState, y: np.ndarray, weight: float, epoch: int) -> None:
    """Write the gradients of log Z with respect to the output moments, and update the noise."""
    unit_buffer, gamma = state.unit_buffer, state.noise_gamma
    for k in range(len(y)):
        unit = state.layers[-1, UNIT_OFFSET] + k
        shape, rate = gamma[k, 0], gamma[k, 1]
        residual, variance = (
            float(y[k] - unit_buffer[Z_MEAN, unit]),
            float(unit_buffer[Z_VARIANCE, unit]),
        )
        precision = 1 / (variance + rate / ((shape - 1) * weight))
        score = residual * precision
        unit_buffer[GRAD_MEAN, unit] = score
        unit_buffer[GRAD_VARIANCE, unit] = 0.5 * (score * score - precision)
        _accumulate_log_z(state.log_z_terms, epoch, residual * score, precision)
        new_shape, new_rate = match_gamma(shape, rate, residual * residual, variance)
        if has_finite_variance(new_shape, new_rate):
            shape, rate = shape + weight * (new_shape - shape), rate + weight * (new_rate - rate)
            if has_finite_variance(shape, rate):
                gamma[k, 0], gamma[k, 1] = shape, rate


@jitable
def _accumulate_log_z(
    terms: np.ndarray, epoch: int, squared_z_score: float, precision: float
) -> None:
    """Add one target to `FilterState.log_z_terms`; the product avoids a logarithm per row."""
    terms[epoch, 0] -= squared_z_score
    terms[epoch, 1] *= precision
    if not 1e-200 < terms[epoch, 1] < 1e200:
        terms[epoch, 0] += math.log(terms[epoch, 1])
        terms[epoch, 1] = 1.0


def _match_moments(
    mean: Array, variance: Array, grad_weight_mean: Array, grad_weight_variance: Array
) -> tuple[Array, Array]:
    """Return a weight's updated mean and variance, from the gradients of log Z."""
    xp = get_namespace(mean)
    new_variance = variance - variance * variance * (
        grad_weight_mean * grad_weight_mean - 2 * grad_weight_variance
    )
    is_valid = new_variance > 0
    return xp.where(is_valid, mean + variance * grad_weight_mean, mean), xp.where(
        is_valid, new_variance, variance
    )


@fused(updates=4)
def _update_unit(
    mean: Array,
    variance: Array,
    grad_input_mean: Array,
    grad_input_variance: Array,
    input_mean: Array,
    input_variance: Array,
    grad_mean: Array,
    grad_variance: Array,
) -> tuple[Array, ...]:
    grad_weight_mean = grad_mean * input_mean + 2 * grad_variance * mean * input_variance
    grad_weight_variance = grad_variance * (input_mean * input_mean + input_variance)
    return (
        *_match_moments(mean, variance, grad_weight_mean, grad_weight_variance),
        grad_input_mean + grad_mean * mean + 2 * grad_variance * variance * input_mean,
        grad_input_variance + grad_variance * (mean * mean + variance),
    )


@fused(updates=2)
def _update_input(
    mean: Array, variance: Array, grad_mean: Array, grad_variance: Array, value: Array
) -> tuple[Array, Array]:
    return _match_moments(mean, variance, grad_mean * value, grad_variance * (value * value))


@fused(updates=2)
def _apply_relu_vjp(
    grad_mean: Array, grad_variance: Array, mean: Array, active: Array, density: Array
) -> tuple[Array, Array]:
    moments = ReluMoments(mean, ZERO, active, density)  # The VJP does not read the variance.
    return compute_relu_vjp(moments, grad_mean, grad_variance)


@jitable
def _run_backward_pass(state: FilterState, x: np.ndarray) -> None:
    layers, unit_buffer, means, variances = (
        state.layers,
        state.unit_buffer,
        state.mean,
        state.variance,
    )
    for layer in range(len(layers) - 1, min(2, len(layers) - 1) - 1, -1):
        input_offset, padded_width = layers[layer - 1, UNIT_OFFSET], layers[layer - 1, PADDED_WIDTH]
        grad_mean, grad_variance = (
            unit_buffer[GRAD_MEAN][input_offset : input_offset + padded_width],
            unit_buffer[GRAD_VARIANCE][input_offset:],
        )
        input_mean, input_variance = (
            unit_buffer[MEAN][input_offset:],
            unit_buffer[VARIANCE][input_offset:],
        )
        _copy_pair(grad_mean, grad_variance, 0.0, 0.0)
        for j in range(layers[layer, WIDTH]):
            offset, unit = (
                layers[layer, WEIGHT_OFFSET] + j * padded_width,
                layers[layer, UNIT_OFFSET] + j,
            )
            _update_unit(
                means[offset : offset + padded_width],
                variances[offset:],
                grad_mean,
                grad_variance,
                input_mean,
                input_variance,
                unit_buffer[GRAD_MEAN, unit],
                unit_buffer[GRAD_VARIANCE, unit],
            )
        if layer > 1:
            _apply_relu_vjp(
                grad_mean,
                grad_variance,
                input_mean,
                unit_buffer[ACTIVE][input_offset:],
                unit_buffer[DENSITY][input_offset:],
            )
    if len(layers) > 2:
        unit_offset, padded_width = layers[1, UNIT_OFFSET], layers[1, PADDED_WIDTH]
        grad_mean, grad_variance = (
            unit_buffer[GRAD_MEAN][unit_offset:],
            unit_buffer[GRAD_VARIANCE][unit_offset:],
        )
        for i in range(len(x) + 1):
            value, offset = x[i] if i < len(x) else np.float32(1), i * padded_width
            _update_input(
                means[offset : offset + padded_width],
                variances[offset:],
                grad_mean,
                grad_variance,
                value,
            )
