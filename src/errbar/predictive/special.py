"""Elementwise special functions that run on numpy arrays, tensors and SIMD vectors."""

from errbar.jit.simd.vector import evaluate_polynomial
from errbar.predictive.kernels import GAUSSIAN_COEFFICIENTS, MAPPING_SCALE
from errbar.utils.arrays import ArrayT, get_namespace

STIRLING_SHIFT = 6
"""From this argument on, four terms of Stirling's series are accurate to 1e-10."""


def compute_log1p(x: ArrayT) -> ArrayT:
    """Return log(1 + x), also where 1 + x rounds."""
    xp = get_namespace(x)
    is_small = abs(x) < 0.01
    series = evaluate_polynomial(xp.where(is_small, -x, 0.0), [1 / n for n in range(1, 8)])
    return xp.where(is_small, x * series, xp.log(1 + x))


def compute_softplus(x: ArrayT) -> tuple[ArrayT, ArrayT]:
    """Return log(1 + exp(x)) and its derivative, the logistic function."""
    xp = get_namespace(x)
    decay = xp.exp(xp.where(x > 0, -x, x))
    return xp.where(x > 0, x, 0.0) + xp.log(1 + decay), xp.where(x > 0, 1.0, decay) / (1 + decay)


def compute_mills_ratio(z: ArrayT) -> ArrayT:
    """Return (1 − Φ(z)) / φ(z), for `z` ≥ 0."""
    inverse = 1 / (MAPPING_SCALE + z)
    return inverse * evaluate_polynomial(2 * MAPPING_SCALE * inverse - 1, GAUSSIAN_COEFFICIENTS)


def compute_stirling_error(x: ArrayT) -> tuple[ArrayT, ArrayT]:
    """Return log Γ(x) − (x − ½)·log x + x − ½·log 2π and its derivative, for `x` > 0.

    Densities that are written with it have no large terms that cancel (Loader, 2000).
    """
    xp = get_namespace(x)
    is_small = x < STIRLING_SHIFT
    r = 1 / xp.where(is_small, x + STIRLING_SHIFT, x)
    value = r * evaluate_polynomial(r * r, [1 / 12, -1 / 360, 1 / 1260, -1 / 1680])
    derivative = r * r * evaluate_polynomial(r * r, [-1 / 12, 1 / 120, -1 / 252, 1 / 240])
    small = xp.where(is_small, x, 1.0)
    shifted = small + STIRLING_SHIFT
    log_ratio = xp.log(shifted / small)
    # The recurrence Γ(x + 1) = x·Γ(x), applied STIRLING_SHIFT times.
    product, reciprocals = shifted / small, 0.5 / small + 0.5 / shifted
    for step in range(1, STIRLING_SHIFT):
        product, reciprocals = product * shifted / (small + step), reciprocals + 1 / (small + step)
    correction = (small - 0.5) * log_ratio + xp.log(product) - STIRLING_SHIFT
    return (
        value + xp.where(is_small, correction, 0.0),
        derivative + xp.where(is_small, log_ratio - reciprocals, 0.0),
    )
