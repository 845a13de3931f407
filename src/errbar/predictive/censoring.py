"""Elementwise log-likelihoods of observations that may be censored.

The argument `code` is 0 for an exact observation, 1 if the true value is above it, and −1 if it is
below. Results are as in `densities`: the log-likelihood, then its derivatives.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from errbar.predictive.densities import (
    HALF_LOG_TWO_PI,
    evaluate_log_gamma,
    evaluate_student_t,
)
from errbar.predictive.special import compute_log1p, compute_mills_ratio
from errbar.utils.arrays import Array, get_namespace

_STEPS = [index / 8 for index in range(-24, 19)]
QUADRATURE_NODES = [math.exp(math.pi / 2 * math.sinh(step)) for step in _STEPS]
QUADRATURE_WEIGHTS = [
    node * math.cosh(step) * math.pi / 16
    for node, step in zip(QUADRATURE_NODES, _STEPS, strict=True)
]
"""The double-exponential rule for integrals from 0 to ∞ (Takahasi and Mori, 1974)."""


class Terms(NamedTuple):
    """The log-likelihood of a standardized value z, and its derivatives for z and the shape."""

    log_prob: Array
    grad_z: Array
    grad_shape: Array


def evaluate_censored_gaussian(
    y: Array, code: Array, mean: Array, scale: Array
) -> tuple[Array, Array, Array]:
    """Return the Gaussian log-likelihood, and its derivatives for `mean` and `scale`."""
    z = (y - mean) / scale
    exact, side = Terms(-0.5 * z * z - HALF_LOG_TWO_PI, -z, 0 * z), _compute_sign(z)
    ratio = compute_mills_ratio(side * z)
    tail = Terms(exact.log_prob + get_namespace(z).log(ratio), -side / ratio, 0 * z)
    return _unstandardize(_select_terms(code, side, exact, tail), code, z, scale)[:3]


def evaluate_censored_student_t(
    y: Array, code: Array, mean: Array, scale: Array, degrees: Array
) -> tuple[Array, Array, Array, Array]:
    """Return Student's log-likelihood, and its derivatives for `mean`, `scale` and `degrees`."""

    def evaluate_density(z: Array) -> Terms:
        log_density, grad_mean, _, grad_degrees = evaluate_student_t(z, 0 * z, 0 * z + 1, degrees)
        return Terms(log_density, -grad_mean, grad_degrees)

    z = (y - mean) / scale
    step = _compute_sign(z) * (1 + z * z / degrees) / (1 + abs(z))
    return _unstandardize(_evaluate_by_quadrature(evaluate_density, code, z, step), code, z, scale)


def evaluate_censored_log_gamma(u: Array, code: Array, shape: Array) -> Terms:
    """Return the log-likelihood of `u` = log(Y / E Y) for a gamma Y, and both derivatives."""
    xp, grad_u = get_namespace(u), evaluate_log_gamma(u, shape)[1]
    curvature = abs(shape - grad_u)
    # Below a shape of 1, the tail on the left of the mode is exponential with the rate `shape`.
    factor = xp.where((u < 0) & (shape < 1), shape, 1.0)
    step = _compute_sign(u) / (abs(grad_u) + xp.sqrt(curvature * factor))
    return _evaluate_by_quadrature(lambda z: Terms(*evaluate_log_gamma(z, shape)), code, u, step)


def _compute_sign(z: Array) -> Array:
    return get_namespace(z).where(z < 0, 0 * z - 1, 1.0)


def _evaluate_by_quadrature(
    evaluate_density: Callable[[Array], Terms], code: Array, z: Array, step: Array
) -> Terms:
    """Integrate the density from `z` away from its mode, at distances in units of `step`."""
    xp, exact = get_namespace(z), evaluate_density(z)
    total, grad_total = 0 * z, 0 * z
    for node, weight in zip(QUADRATURE_NODES, QUADRATURE_WEIGHTS, strict=True):
        log_density, _, grad_shape = evaluate_density(z + step * node)
        log_ratio = log_density - exact.log_prob
        term = xp.where(
            log_ratio > -60, weight * xp.exp(xp.where(log_ratio < 0, log_ratio, 0.0)), 0.0
        )
        total, grad_total = total + term, grad_total + term * grad_shape
    tail = Terms(
        exact.log_prob + xp.log(total * abs(step)), -1 / (total * step), grad_total / total
    )
    return _select_terms(code, _compute_sign(step), exact, tail)


def _select_terms(code: Array, side: Array, exact: Terms, tail: Terms) -> Terms:
    """Select `exact`, the `tail` on the `side` of z, or that tail's complement."""
    xp = get_namespace(side)
    probability = xp.exp(tail.log_prob)
    odds = probability / (1 - probability)
    complement = compute_log1p(-probability), -odds * tail.grad_z, -odds * tail.grad_shape
    is_exact, is_tail = abs(code) < 0.5, code * side > 0
    return Terms(
        *(
            xp.where(is_exact, first, xp.where(is_tail, second, third))
            for first, second, third in zip(exact, tail, complement, strict=True)
        )
    )


def _unstandardize(
    terms: Terms, code: Array, z: Array, scale: Array
) -> tuple[Array, Array, Array, Array]:
    """Return `terms` for y = mean + scale·z, with the derivatives for mean, scale and shape."""
    is_exact = 1 - abs(code)
    log_prob = terms.log_prob - is_exact * get_namespace(scale).log(scale)
    grad_scale = -(z * terms.grad_z + is_exact) / scale
    return log_prob, -terms.grad_z / scale, grad_scale, terms.grad_shape
