"""Elementwise log-densities, shared by the likelihoods and the predictive distributions.

Each function returns the log-density, then its derivatives. The numba backend uses the
derivatives; the PyTorch backend differentiates the log-density, and the tests compare the two.
"""

import math

from errbar.predictive.special import compute_log1p, compute_softplus, compute_stirling_error
from errbar.utils.arrays import ArrayT, get_namespace

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
MAX_LOG_RATIO = 60.0
"""The bound on the exponent of the gamma density, which keeps it finite in float32."""


def evaluate_gaussian(
    y: ArrayT, mean: ArrayT | float, scale: ArrayT
) -> tuple[ArrayT, ArrayT, ArrayT]:
    """Return log N(y | mean, scale²) and its derivatives with respect to `mean` and `scale`."""
    inverse_scale = 1 / scale
    z = (y - mean) * inverse_scale
    log_density = -0.5 * z * z - get_namespace(scale).log(scale) - HALF_LOG_TWO_PI
    return log_density, z * inverse_scale, (z * z - 1) * inverse_scale


def evaluate_student_t(
    y: ArrayT, mean: ArrayT, scale: ArrayT, degrees: ArrayT
) -> tuple[ArrayT, ArrayT, ArrayT, ArrayT]:
    """Return Student's log-density and its derivatives for `mean`, `scale` and `degrees`."""
    xp = get_namespace(scale)
    z = (y - mean) / scale
    log_tail = xp.log(1 + z * z / degrees)
    weight = (degrees + 1) / (degrees + z * z)
    log_ratio, ratio_derivative = _compute_log_gamma_ratio(0.5 * degrees)
    log_density = log_ratio - HALF_LOG_TWO_PI - xp.log(scale) - 0.5 * (degrees + 1) * log_tail
    grad_degrees = 0.5 * (ratio_derivative - log_tail + weight * z * z / degrees)
    return log_density, weight * z / scale, (weight * z * z - 1) / scale, grad_degrees


def evaluate_log_gamma(u: ArrayT, shape: ArrayT) -> tuple[ArrayT, ArrayT, ArrayT]:
    """Return the log-density of `u` = log(Y / E Y) for a gamma Y, and both derivatives."""
    xp = get_namespace(u)
    excess = xp.exp(xp.where(u < MAX_LOG_RATIO, u, MAX_LOG_RATIO)) - 1
    error, grad_error = compute_stirling_error(shape)
    log_density = shape * (u - excess) + 0.5 * xp.log(shape) - HALF_LOG_TWO_PI - error
    return log_density, -shape * excess, u - excess + 0.5 / shape - grad_error


def evaluate_poisson(y: ArrayT, log_mean: ArrayT) -> tuple[ArrayT, ArrayT]:
    """Return the log-probability of the count `y`, and its derivative for `log_mean`."""
    residual = y - get_namespace(log_mean).exp(log_mean)
    return residual + _compute_count_terms(y, log_mean), residual


def evaluate_negative_binomial(
    y: ArrayT, log_mean: ArrayT, shape: ArrayT
) -> tuple[ArrayT, ArrayT, ArrayT]:
    """Return the log-probability of the count `y`, and its derivatives for the other arguments.

    The variance is mean + mean² / `shape`.
    """
    xp = get_namespace(log_mean)
    mean = xp.exp(log_mean)
    relative = (y - mean) / (mean + shape)
    is_near = relative > -0.5
    log_ratio = xp.where(
        is_near,
        compute_log1p(xp.where(is_near, relative, 0.0)),
        xp.log((y + shape) / (mean + shape)),
    )
    (error, grad_error), (base_error, grad_base) = map(compute_stirling_error, (y + shape, shape))
    log_prob = (y + shape) * log_ratio - 0.5 * xp.log(1 + y / shape) + error - base_error
    grad_shape = log_ratio - relative + 0.5 * y / (shape * (y + shape)) + grad_error - grad_base
    return log_prob + _compute_count_terms(y, log_mean), shape * relative, grad_shape


def evaluate_bernoulli(y: ArrayT, logit: ArrayT) -> tuple[ArrayT, ArrayT]:
    """Return the log-probability of `y` in [0, 1], and its derivative for `logit`."""
    log_normalizer, probability = compute_softplus(logit)
    return y * logit - log_normalizer, y - probability


def _compute_count_terms(y: ArrayT, log_mean: ArrayT) -> ArrayT:
    """Return y·log_mean − log y! − y."""
    log_next = get_namespace(y).log(y + 1)
    constant = 1 - HALF_LOG_TWO_PI - compute_stirling_error(y + 1)[0]
    return y * (log_mean - log_next) - 0.5 * log_next + constant


def _compute_log_gamma_ratio(x: ArrayT) -> tuple[ArrayT, ArrayT]:
    """Return log Γ(x + ½) − log Γ(x) − ½ log x and its derivative, by Stirling's series."""
    xp = get_namespace(x)
    r = 1 / (x + 3)
    r2 = r * r
    value = r * (-1 / 8 + r2 * (1 / 192 + r2 * (-1 / 640 + r2 * 17 / 14336)))
    derivative = r2 * (1 / 8 + r2 * (-1 / 64 + r2 * (1 / 128 - r2 * 17 / 2048))) + 0.5 * (r - 1 / x)
    product = xp.sqrt((x + 3) / x)
    for step in range(3):
        product = product * (x + step) / (x + step + 0.5)
        derivative = derivative + 1 / (x + step) - 1 / (x + step + 0.5)
    return value + xp.log(product), derivative
