"""The perceptron's forward and backward passes over one batch.

Activations are stored as (units, rows). SIMD vectors run along the rows, so that every layer width
uses full vectors. Each layer's units are followed by a constant 1, the input of the bias.
"""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from errbar.backends.numba.activations import apply_activation, apply_activation_value
from errbar.jit.cache import jitable, jitable_view
from errbar.jit.simd.fusion import fused
from errbar.jit.simd.inner_products import write_inner_products
from errbar.jit.simd.matmul import matmul
from errbar.jit.simd.matrices import allocate_aligned, pad_length, transpose_rows
from errbar.jit.simd.random import fill_normal, fill_uniform
from errbar.utils.arrays import Array, get_namespace

BUFFER_COUNT = 6
# The buffers in `Buffers.units`. Only the local reparameterization uses the last two.
VALUE, DERIVATIVE, DELTA, SCRATCH, SQUARE, VARIANCE_DELTA = range(BUFFER_COUNT)
# The columns of `Buffers.layers`.
WIDTH, UNIT_OFFSET, WEIGHT_OFFSET = range(3)


class Buffers(NamedTuple):
    """A perceptron's shape, and the memory for one batch.

    Attributes:
        layers: Each layer's width and offsets, (layers, 3). Layer 0 is the input.
        bins: The piecewise-linear features, (bins, 3): input column, lower edge, 1 / width.
        activation: An index into `ACTIVATIONS`.
        units: The buffers, (up to 6, units of all layers, padded rows).
        indices: The row indices 0, 1, 2, ..., which kernels cannot allocate.
    """

    layers: np.ndarray
    bins: np.ndarray
    activation: int
    units: np.ndarray
    indices: np.ndarray


def allocate_buffers(
    widths: tuple[int, ...], bins: np.ndarray, activation: int, row_count: int, buffer_count: int
) -> Buffers:
    """Allocate the first `buffer_count` buffers for `row_count` rows, with the dtype of `bins`."""
    row_count = pad_length(row_count, bins.dtype)
    *unit_offsets, unit_count = accumulate((width + 1 for width in widths), initial=0)
    weight_offsets = accumulate(((n + 1) * m for n, m in pairwise(widths)), initial=0)
    layers = np.array(list(zip(widths, unit_offsets, weight_offsets, strict=True)), np.int64)
    units = allocate_aligned((buffer_count, unit_count, row_count), bins.dtype)
    units[VALUE, layers[:, UNIT_OFFSET] + layers[:, WIDTH]] = 1
    return Buffers(layers, bins, activation, units, np.arange(row_count))


@jitable_view
def get_units(buffers: Buffers, buffer: int, layer: int, bias_count: int = 0) -> np.ndarray:
    """Return one layer's slice of `buffer`, with the constant unit if `bias_count` is 1."""
    first = buffers.layers[layer, UNIT_OFFSET]
    return buffers.units[buffer][first : first + buffers.layers[layer, WIDTH] + bias_count]


@jitable_view
def _get_matrix(buffers: Buffers, flat: np.ndarray, layer: int) -> np.ndarray:
    """Return the view of `flat` that holds the weights from `layer` to the next layer."""
    span = flat[buffers.layers[layer, WEIGHT_OFFSET] : buffers.layers[layer + 1, WEIGHT_OFFSET]]
    return span.reshape((buffers.layers[layer + 1, WIDTH], buffers.layers[layer, WIDTH] + 1))


@fused(writes=1)
def _encode_bin(x: Array, start: Array, inverse_width: Array) -> Array:
    return get_namespace(x).clip((x - start) * inverse_width, 0.0, 1.0) - 0.5


@fused(updates=1)
def _backpropagate_bin(total: Array, delta: Array, feature: Array, inverse_width: Array) -> Array:
    return total + get_namespace(feature).where(abs(feature) < 0.5, delta * inverse_width, 0.0)


@fused(updates=2)
def _apply_dropout(
    value: Array, derivative: Array, uniform: Array, rate: Array, scale: Array
) -> tuple[Array, ...]:
    mask = get_namespace(value).where(uniform > rate, scale, 0.0)
    return value * mask, derivative * mask


@fused(updates=1)
def _multiply_by(value: Array, factor: Array) -> Array:
    return value * factor


@fused(writes=1)
def _write_square(value: Array) -> Array:
    return value * value


@fused(updates=2)
def _sample_activation(mean: Array, normal: Array, variance: Array) -> tuple[Array, Array]:
    """Return a sampled pre-activation and its derivative with respect to `variance`."""
    variance = variance + 1e-30
    scaled = normal / get_namespace(variance).sqrt(variance)
    return mean + scaled * variance, 0.5 * scaled


@fused(updates=1)
def _sum_deltas(grad_mean: Array, grad_square: Array, value: Array, derivative: Array) -> Array:
    return (grad_mean + 2 * value * grad_square) * derivative


@jitable
def load_rows(buffers: Buffers, x: np.ndarray, rows: np.ndarray) -> None:
    """Load the rows of `x` with the indices `rows` as the batch, and compute their bin features."""
    inputs = buffers.units[VALUE]
    transpose_rows(inputs, x, rows)
    for i in range(len(buffers.bins)):
        column = int(buffers.bins[i, 0])
        _encode_bin(inputs[x.shape[1] + i], inputs[column], buffers.bins[i, 1], buffers.bins[i, 2])


@jitable
def forward_deterministic(buffers: Buffers, weights: np.ndarray, with_derivatives: bool) -> None:
    """Run the network without dropout. A backward pass needs `with_derivatives`."""
    last = len(buffers.layers) - 1
    for layer in range(1, last + 1):
        inputs, values = get_units(buffers, VALUE, layer - 1, 1), get_units(buffers, VALUE, layer)
        matmul(values, _get_matrix(buffers, weights, layer - 1), inputs)
        if layer < last and with_derivatives:
            apply_activation(buffers.activation, get_units(buffers, DERIVATIVE, layer), values)
        elif layer < last:
            apply_activation_value(buffers.activation, values)


@jitable
def forward(buffers: Buffers, weights: np.ndarray, dropout: float, rng_state: np.ndarray) -> None:
    last = len(buffers.layers) - 1
    for layer in range(1, last + 1):
        inputs, values = get_units(buffers, VALUE, layer - 1, 1), get_units(buffers, VALUE, layer)
        matmul(values, _get_matrix(buffers, weights, layer - 1), inputs)
        if layer < last:
            derivatives = get_units(buffers, DERIVATIVE, layer)
            apply_activation(buffers.activation, derivatives, values)
            if dropout > 0:
                uniforms = get_units(buffers, SCRATCH, layer)
                fill_uniform(uniforms, rng_state)
                _apply_dropout(values, derivatives, uniforms, dropout, 1 / (1 - dropout))


@jitable
def _backpropagate_layer(
    buffers: Buffers, weights: np.ndarray, layer: int, source: int, target: int
) -> None:
    """Multiply the next layer's `source` buffer by the transposed weights, into `target`."""
    matrix = _get_matrix(buffers, weights, layer)
    matmul(get_units(buffers, target, layer), matrix.T, get_units(buffers, source, layer + 1))


@jitable
def backpropagate_to_hidden(buffers: Buffers, weights: np.ndarray) -> None:
    """Compute the deltas of all hidden pre-activations from those of the outputs."""
    for layer in range(len(buffers.layers) - 2, 0, -1):
        _backpropagate_layer(buffers, weights, layer, DELTA, DELTA)
        _multiply_by(get_units(buffers, DELTA, layer), get_units(buffers, DERIVATIVE, layer))


@jitable
def backpropagate_to_inputs(buffers: Buffers, weights: np.ndarray) -> None:
    """Compute the deltas of the inputs, through the bin features too, from those of the outputs."""
    backpropagate_to_hidden(buffers, weights)
    _backpropagate_layer(buffers, weights, 0, DELTA, DELTA)
    deltas, values = buffers.units[DELTA], buffers.units[VALUE]
    first = buffers.layers[0, WIDTH] - len(buffers.bins)
    for i in range(len(buffers.bins)):
        column = int(buffers.bins[i, 0])
        _backpropagate_bin(deltas[column], deltas[first + i], values[first + i], buffers.bins[i, 2])


@jitable
def _write_weight_gradient(
    buffers: Buffers, gradient: np.ndarray, layer: int, inputs: int, deltas: int
) -> None:
    left, right = get_units(buffers, deltas, layer + 1), get_units(buffers, inputs, layer, 1)
    write_inner_products(_get_matrix(buffers, gradient, layer), left, right)


@jitable
def backward(buffers: Buffers, weights: np.ndarray, gradient: np.ndarray) -> None:
    backpropagate_to_hidden(buffers, weights)
    for layer in range(len(buffers.layers) - 1):
        _write_weight_gradient(buffers, gradient, layer, VALUE, DELTA)


@jitable
def forward_local(
    buffers: Buffers, mean: np.ndarray, variance: np.ndarray, rng_state: np.ndarray
) -> None:
    """Sample each pre-activation from N(mean·a, variance·a²)."""
    last = len(buffers.layers) - 1
    for layer in range(1, last + 1):
        inputs, values = get_units(buffers, VALUE, layer - 1, 1), get_units(buffers, VALUE, layer)
        squares = get_units(buffers, SQUARE, layer - 1, 1)
        normals = get_units(buffers, VARIANCE_DELTA, layer)
        variances = get_units(buffers, SCRATCH, layer)
        _write_square(squares, inputs)
        matmul(values, _get_matrix(buffers, mean, layer - 1), inputs)
        matmul(variances, _get_matrix(buffers, variance, layer - 1), squares)
        fill_normal(normals, rng_state)
        _sample_activation(values, normals, variances)
        if layer < last:
            apply_activation(buffers.activation, get_units(buffers, DERIVATIVE, layer), values)


@jitable
def backward_local(
    buffers: Buffers,
    mean: np.ndarray,
    variance: np.ndarray,
    mean_gradient: np.ndarray,
    variance_gradient: np.ndarray,
) -> None:
    for layer in range(len(buffers.layers) - 2, -1, -1):
        output_deltas = get_units(buffers, DELTA, layer + 1)
        _multiply_by(get_units(buffers, VARIANCE_DELTA, layer + 1), output_deltas)
        _write_weight_gradient(buffers, mean_gradient, layer, VALUE, DELTA)
        _write_weight_gradient(buffers, variance_gradient, layer, SQUARE, VARIANCE_DELTA)
        if layer > 0:
            _backpropagate_layer(buffers, mean, layer, DELTA, DELTA)
            _backpropagate_layer(buffers, variance, layer, VARIANCE_DELTA, SCRATCH)
            deltas, values = get_units(buffers, DELTA, layer), get_units(buffers, VALUE, layer)
            derivatives = get_units(buffers, DERIVATIVE, layer)
            _sum_deltas(deltas, get_units(buffers, SCRATCH, layer), values, derivatives)
