"""Means and variances through a ReLU network with independent Gaussian weights.

For weight means M and variances V, and inputs with means m and variances v, a layer's outputs have
the means Mm and the variances M²v + V(m² + v). These functions work on numpy arrays and tensors;
`compute_relu_moments` also compiles to SIMD code.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from errbar.jit.simd.vector import evaluate_polynomial
from errbar.utils.arrays import Array, get_namespace

MIN_VARIANCE = 1e-30

# Mills' ratio is 1/(t + 1/(t + c)), where c = 2/(t + 3/(t + ...)). This Chebyshev interpolant in
# u = 4/(4 + t) gives c/u within 5e-7 of its value for t up to 40, where float64 densities end.
CONTINUED_FRACTION_COEFFICIENTS = (
    0.4999188588,
    0.5027695692,
    0.36794659,
    0.4984788891,
    -1.192473786,
    2.556169148,
    -3.499844444,
    -0.5237493435,
    4.999702202,
    -3.942280191,
    0.9866770345,
)


class ReluMoments(NamedTuple):
    """The moments of max(z, 0) for Gaussian z, and two terms of their derivatives."""

    mean: Array
    variance: Array
    active: Array
    """The probability that z > 0."""
    density: Array
    """The density of z at 0."""


def compute_relu_moments(mean: Array, variance: Array) -> ReluMoments:
    """Exact moment matching.

    The textbook formulas subtract nearly equal terms in the tail. Here each partial moment of the
    tail is the one before times a level of the continued fraction, so nothing cancels.
    """
    xp = get_namespace(mean)
    std = xp.sqrt(variance + MIN_VARIANCE)
    inverse_std = 1 / std
    is_positive = mean > 0
    t = xp.where(is_positive, mean, -mean) * inverse_std
    u = 4 / (4 + t)
    fraction = u * evaluate_polynomial(u, CONTINUED_FRACTION_COEFFICIENTS)
    normal_pdf = xp.exp(-0.5 * t * t) * (1 / math.sqrt(2 * math.pi))
    tail_mean = normal_pdf / (t * (t + fraction) + 1)
    tail_probability = tail_mean * (t + fraction)
    tail_variance = tail_mean * (fraction - tail_mean)
    return ReluMoments(
        std * tail_mean + xp.where(is_positive, mean, 0.0),
        variance * xp.where(is_positive, 1 - 2 * tail_probability + tail_variance, tail_variance),
        xp.where(is_positive, 1 - tail_probability, tail_probability),
        normal_pdf * inverse_std,
    )


def compute_relu_vjp(
    unit: ReluMoments, grad_mean: Array, grad_variance: Array
) -> tuple[Array, Array]:
    """Backpropagate gradients from the moments of max(z, 0) to the moments of z."""
    return (
        grad_mean * unit.active + grad_variance * 2 * unit.mean * (1 - unit.active),
        grad_mean * 0.5 * unit.density + grad_variance * (unit.active - unit.mean * unit.density),
    )


Layer = tuple[Array, Array]
"""The means and the variances of a layer's weights: (units, inputs + 1), the bias last."""


def propagate_moments(layers: Sequence[Layer], x: Array) -> tuple[Array, Array, list[ReluMoments]]:
    """Return the output means, the output variances and each hidden layer's moments."""
    hidden: list[ReluMoments] = []
    mean, variance = _propagate_affine(layers[0], x, None)
    for layer in layers[1:]:
        hidden.append(compute_relu_moments(mean, variance))
        mean, variance = _propagate_affine(layer, hidden[-1].mean, hidden[-1].variance)
    return mean, variance, hidden


def compute_input_vjp(layers: Sequence[Layer], x: Array, cotangents: Array) -> Array:
    """Return the gradient of sum(cotangents * output means) with respect to `x`."""
    grad_mean, grad_variance = cotangents, 0 * cotangents
    for layer, unit in zip(layers[:0:-1], propagate_moments(layers, x)[2][::-1], strict=True):
        means, variances = (matrix[:, :-1] for matrix in layer)
        grad_mean, grad_variance = compute_relu_vjp(
            unit,
            grad_mean @ means + 2 * unit.mean * (grad_variance @ variances),
            grad_variance @ (means * means + variances),
        )
    means, variances = (matrix[:, :-1] for matrix in layers[0])
    return grad_mean @ means + 2 * x * (grad_variance @ variances)


def _propagate_affine(layer: Layer, mean: Array, variance: Array | None) -> tuple[Array, Array]:
    means, variances = (matrix[:, :-1].T for matrix in layer)
    output_variance = (mean * mean) @ variances + layer[1][:, -1]
    if variance is not None:
        output_variance = output_variance + variance @ (means * means + variances)
    return mean @ means + layer[0][:, -1], output_variance
