"""Gamma posteriors of the noise precision and of the weights' prior precision."""

import math

import numpy as np

from errbar.jit.cache import jitable

MAX_CAVITY_VARIANCE = 1e6
"""A wider cavity is improper to within rounding."""


@jitable
def match_gamma(
    shape: float, rate: float, squared_residual: float, variance: float
) -> tuple[float, float]:
    """Gamma(shape, rate) after a residual r ~ N(0, variance + 1/precision), where r² is given.

    With Z, Z₁ and Z₂ the densities of r at the noise variances b/(a−1), b/a and b/(a+1),
    1/a′ = (Z·Z₂/Z₁²)(a+1)/a − 1 and a′/b′ = (Z₁/Z)·a/b. The differences between the three
    variances are taken in closed form: for a large shape they would otherwise be lost to rounding.
    """
    total_variance = variance + rate / shape
    upper_difference = rate / (shape * (shape - 1) * total_variance)
    lower_difference = rate / (shape * (shape + 1) * total_variance)
    second_difference = 2 * upper_difference / (shape + 1)
    squared_z_score = squared_residual / total_variance
    product = second_difference - upper_difference * lower_difference
    log_ratio = 0.5 * (
        squared_z_score
        * (second_difference - 2 * upper_difference * lower_difference)
        / (1 + product)
        - math.log1p(product)
    )
    new_shape = shape / (math.expm1(log_ratio) * (shape + 1) + 1)
    inverse_gain = math.exp(
        0.5 * squared_z_score * upper_difference / (1 + upper_difference)
    ) / math.sqrt(1 + upper_difference)
    return new_shape, new_shape * inverse_gain * rate / shape


@jitable
def has_finite_variance(shape: float, rate: float) -> bool:
    """Return whether E[1/precision] is finite; an outlier can make the moment match invalid."""
    return 1 < shape < math.inf and 0 < rate < math.inf


@jitable
def refine_prior(
    mean: np.ndarray,
    variance: np.ndarray,
    site_precision: np.ndarray,
    sites: np.ndarray,
    gamma: np.ndarray,
    max_prior_variance: float,
    skip_weak_weights: bool,
) -> None:
    """One sweep of expectation propagation over the weights' prior factors.

    A weight's site is a precision, and a row of `sites`: its terms of the Gamma's shape and rate,
    then the layer's fan-in d. The weight times √d has the precision that `gamma` describes.

    With `skip_weak_weights`, a weight whose cavity precision is below the prior precision does not
    update `gamma`: its cavity mean is mostly noise, which would bias the prior variance upwards.
    Otherwise only a weight with an improper cavity is skipped, as in the paper.

    The variance is capped at `max_prior_variance`. A wider prior scales up the weight means, which
    widens the prior again; heavy-tailed rows make that feedback diverge.
    """
    shape, rate = gamma[0], gamma[1]
    for i in range(len(sites)):
        fan_in, cavity_shape, cavity_rate = sites[i, 2], shape - sites[i, 0], rate - sites[i, 1]
        if fan_in == 0 or not has_finite_variance(cavity_shape, cavity_rate):
            continue
        precision_mean = float(mean[i]) / variance[i]
        cavity_precision = 1 / float(variance[i]) - site_precision[i]
        precision = fan_in * max((cavity_shape - 1) / cavity_rate, 1 / max_prior_variance)
        if skip_weak_weights:  # An improper cavity still gets the new prior if q remains proper.
            min_for_gamma, min_for_site = precision, -0.5 * precision
        else:
            min_for_gamma = min_for_site = fan_in / MAX_CAVITY_VARIANCE
        matched = cavity_shape, cavity_rate
        if cavity_precision > min_for_gamma:
            squared_residual = fan_in * (precision_mean / cavity_precision) ** 2
            matched = match_gamma(
                cavity_shape, cavity_rate, squared_residual, fan_in / cavity_precision
            )
        if cavity_precision < min_for_site or not has_finite_variance(matched[0], matched[1]):
            continue
        shape, rate = matched
        sites[i, 0], sites[i, 1] = shape - cavity_shape, rate - cavity_rate
        site_precision[i] = precision
        variance[i] = 1 / (cavity_precision + precision)
        mean[i] = precision_mean * variance[i]
    gamma[0], gamma[1] = shape, rate
