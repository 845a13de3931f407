"""The quantiles of each distribution family, with ONNX's operators in place of scipy and numba."""

import math
from collections.abc import Callable
from functools import singledispatch
from typing import Any

import numpy as np

from errbar.export.onnx.functions import apply_elementwise, iterate_while
from errbar.export.onnx.tensor import TracingError, take_indices
from errbar.predictive import densities
from errbar.predictive.censoring import QUADRATURE_NODES, QUADRATURE_WEIGHTS
from errbar.predictive.families.atoms import AtomDistributions
from errbar.predictive.families.base import RowDistributions
from errbar.predictive.families.continuous import ContinuousDistributions
from errbar.predictive.families.counts import CountDistributions
from errbar.predictive.families.gamma import GammaDistributions
from errbar.predictive.special import compute_mills_ratio

TOLERANCE = 2e-4
"""The final width of the bracket around a quantile, in standard deviations."""
MAX_TOLERANCE_FACTOR = 4.0
"""The limit on that standard deviation, relative to the scale of a mixture's components."""
MAX_ITERATION_COUNT = 200
MIN_FLOAT32_TAIL = 0.01
"""Smaller tail probabilities need more digits than ONNX's float32 error function has."""
MIN_TAIL = 1e-12
MAX_EXPONENT = 600.0

Cdf = Callable[[Any], Any]
"""Maps points (rows, targets, points) to probabilities of the same shape."""


@singledispatch
def trace_quantiles(distributions: RowDistributions, levels: Any) -> Any:
    """Return the quantiles at `levels`, which broadcast to the result, (rows, targets, levels)."""
    raise TracingError(f"the quantiles of {type(distributions).__name__}")


@trace_quantiles.register
def _trace_continuous_quantiles(distributions: ContinuousDistributions, levels: Any) -> Any:
    mixtures: Any = distributions.mixtures
    mean, std = mixtures.mean[..., None], np.sqrt(np.add(*mixtures.variances))[..., None]

    def flatten_components(values: Any) -> Any:
        """Return (rows, targets, 1, samples · components)."""
        return np.reshape(values + np.zeros_like(mixtures.location), (*mean.shape, -1))

    # The search is in units of the narrow components, so that float32 loses no digits even if an
    # outlier component dominates `mean` and `std`.
    location, inverse_scale = (
        flatten_components(mixtures.location),
        1 / flatten_components(mixtures.scale),
    )
    weight, section_count = flatten_components(mixtures.weight).mT, 2
    unit = 1 / (inverse_scale @ weight)
    center = unit * ((location * inverse_scale) @ weight)
    location, inverse_scale = (location - center) / unit, unit * inverse_scale
    unit, center = unit[..., 0], center[..., 0]
    if mixtures.degrees is not None:
        degrees = flatten_components(mixtures.degrees)

        def compute_cdf(x: Any) -> Any:
            z = (x[..., None] - location) * inverse_scale
            return (_compute_student_cdf(z, degrees) @ weight)[..., 0]

    elif isinstance(levels, np.ndarray) and (abs(levels - 0.5) <= 0.5 - MIN_FLOAT32_TAIL).all():
        location, slope = location.astype("f"), (inverse_scale / math.sqrt(2)).astype("f")
        weight, section_count = (0.5 * weight).astype("f"), 8

        def compute_cdf(x: Any) -> Any:
            z = (x.astype("f")[..., None] - location) * slope
            return (apply_elementwise("Erf", z) @ weight)[..., 0] + 0.5

    else:

        def compute_cdf(x: Any) -> Any:
            z = (x[..., None] - location) * inverse_scale
            tail = np.exp(-0.5 * z * z - densities.HALF_LOG_TWO_PI) * compute_mills_ratio(abs(z))
            return (np.where(z < 0, tail, 1 - tail) @ weight)[..., 0]

    low, high = ((mean - center + std * bound) / unit for bound in _compute_cantelli_bounds(levels))
    tolerance = TOLERANCE * np.minimum(std / unit, MAX_TOLERANCE_FACTOR)
    low, width = _search_quantiles(compute_cdf, levels, low, high - low, tolerance, section_count)
    standardized = center + unit * (low + 0.5 * width)
    return distributions.transform.unstandardize(standardized.mT).mT


@trace_quantiles.register
def _trace_atom_quantiles(distributions: AtomDistributions, levels: Any) -> Any:
    values, body = distributions.values, distributions.body
    sums = distributions.probabilities.cumsum(axis=1)[:, None, None]
    if body is None:
        return take_indices(values, np.sum(sums[..., :-1] < levels[..., None], axis=-1))
    # A value is at or above the quantile if, for some k, it is at or above the first k point masses
    # and the body supplies the rest of the probability. The quantile is the minimum over k.
    remainders = levels[..., None] - np.concatenate([0 * sums[..., :1], sums], axis=-1)
    body_levels = remainders / np.maximum(1 - sums[..., -1:], MIN_TAIL)
    is_inside = (body_levels > 0) & (body_levels < 1)
    flat = np.where(is_inside, np.clip(body_levels, MIN_TAIL, 1 - MIN_TAIL), 0.5)
    flat = flat.reshape(*flat.shape[:2], -1)
    quantiles = trace_quantiles(body, flat).reshape(-1, *body_levels.shape[1:])
    quantiles = np.where(is_inside, quantiles, np.where(body_levels > 0, np.inf, -np.inf))
    return -np.max(-np.maximum(quantiles, np.r_[-np.inf, values]), axis=-1)


@trace_quantiles.register
def _trace_gamma_quantiles(distributions: GammaDistributions, levels: Any) -> Any:
    log_means, shapes = map(_move_samples_last, (np.log(distributions.means), distributions.shapes))

    def compute_cdf(y: Any) -> Any:
        return _compute_gamma_cdf(np.log(y)[..., None] - log_means, shapes).mean(axis=-1)

    low, high, std = _bracket_positive_quantiles(distributions, levels, 0)
    low, width = _search_quantiles(compute_cdf, levels, low, high - low, TOLERANCE * std, 2)
    return low + 0.5 * width


@trace_quantiles.register
def _trace_count_quantiles(distributions: CountDistributions, levels: Any) -> Any:
    means, shapes = map(_move_samples_last, (distributions.means, distributions.shapes))

    def compute_cdf(counts: Any) -> Any:
        return _compute_count_cdf(counts[..., None], means, shapes).mean(axis=-1)

    low, high, _ = _bracket_positive_quantiles(distributions, levels, distributions.minimum)
    low = np.floor(low) - 1
    # Bisecting a width of a power of two visits only integers.
    width = 2 ** np.ceil(np.log(high - low + 1) / math.log(2))
    low, width = _search_quantiles(compute_cdf, levels, low, width, 1, 2)
    return low + width + distributions.minimum


def _move_samples_last(values: Any) -> Any:
    """Return (rows, targets, 1, samples), in which a runtime's inner loops are long."""
    return values.transpose(1, 2, 0)[:, :, None]


def _compute_cantelli_bounds(levels: Any) -> tuple[Any, Any]:
    """Return bounds on the quantiles of any distribution with mean 0 and variance 1."""
    return -np.sqrt((1 - levels) / levels), np.sqrt(levels / (1 - levels))


def _bracket_positive_quantiles(
    distributions: RowDistributions, levels: Any, minimum: int
) -> tuple[Any, Any, Any]:
    """Return bounds on the quantiles' excess over `minimum`, and the standard deviation."""
    mean, epistemic_std, aleatoric_std = distributions.compute_moments()[..., None]
    std, (low, high) = np.hypot(epistemic_std, aleatoric_std), _compute_cantelli_bounds(levels)
    return np.maximum(mean - minimum + low * std, 0), mean - minimum + high * std, std


def _search_quantiles(
    compute_cdf: Cdf, levels: Any, low: Any, width: Any, tolerance: Any, section_count: int
) -> list[Any]:
    """Narrow each bracket from `low` to `low + width` to at most `tolerance`, and return it."""
    steps, thresholds = np.arange(1.0, section_count), levels[..., None]

    def narrow_brackets(low: Any, width: Any) -> tuple[Any, Any, Any]:
        width = np.where(width > tolerance, width / section_count, width)
        points = low[..., None] + width[..., None] * steps
        cdf = compute_cdf(points.reshape(*low.shape[:2], -1)).reshape(points.shape)
        low = low + width * np.sum(cdf.astype(float) < thresholds, axis=-1, dtype=float)
        return np.any(width > tolerance), low, width

    return iterate_while(narrow_brackets, [low, width], MAX_ITERATION_COUNT)


def _integrate_tail(compute_log_ratio: Callable[[Any], Any], log_density: Any, step: Any) -> Any:
    """Return the CDF at a point, by quadrature away from the mode in units of the signed `step`.

    `compute_log_ratio` maps offsets (nodes, ...) from the point to the changes in `log_density`.
    """
    nodes, weights = np.reshape([QUADRATURE_NODES, QUADRATURE_WEIGHTS], (2, -1, *[1] * step.ndim))
    ratios = np.exp(np.maximum(compute_log_ratio(nodes * step), -MAX_EXPONENT))
    tail = np.exp(log_density) * abs(step) * np.sum(weights * ratios, axis=0)
    return np.where(step < 0, tail, 1 - tail)


def _compute_student_cdf(z: Any, degrees: Any) -> Any:
    log_density = densities.evaluate_student_t(z, 0 * degrees, 0 * degrees + 1, degrees)[0]
    step = np.where(z < 0, -1.0, 1.0) * (1 + z * z / degrees) / (1 + abs(z))
    return _integrate_tail(
        lambda t: -0.5 * (degrees + 1) * np.log((degrees + (z + t) ** 2) / (degrees + z * z)),
        log_density,
        step,
    )


def _compute_gamma_cdf(u: Any, shapes: Any) -> Any:
    """Return the CDF at `u` = log(y / mean)."""
    log_density, slope, _ = densities.evaluate_log_gamma(u, shapes)
    curvature = abs(shapes - slope)
    return _integrate_tail(
        lambda t: shapes * t - curvature * (np.exp(np.minimum(t, MAX_EXPONENT)) - 1),
        log_density,
        _compute_step(slope, curvature, shapes),
    )


def _compute_count_cdf(counts: Any, means: Any, shapes: Any) -> Any:
    """Return the negative binomial CDF, as that of logit Beta(shape, count + 1) at logit p."""
    q, after = means / (means + shapes), counts + 1
    log_mass = densities.evaluate_negative_binomial(counts, np.log(means), shapes)[0]
    total = shapes + after

    def compute_log_ratio(t: Any) -> Any:
        t = np.maximum(t, -MAX_EXPONENT)
        return -after * t - total * np.log1p(q * (np.exp(-t) - 1))

    step = _compute_step(total * q - after, total * q * (1 - q), shapes)
    return _integrate_tail(compute_log_ratio, log_mass + np.log((total - 1) * q), step)


def _compute_step(slope: Any, curvature: Any, shapes: Any) -> Any:
    """Return the length over which a log-concave density decays, signed away from its mode."""
    # Below a shape of 1, the tail on the left of the mode is exponential with the rate `shapes`.
    factor = np.where((slope > 0) & (shapes < 1), shapes, 1.0)
    return np.where(slope > 0, -1.0, 1.0) / (abs(slope) + np.sqrt(curvature * factor))
