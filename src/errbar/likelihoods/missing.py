"""Observations in which some of the targets are missing, marked by NaN."""

from dataclasses import replace

from errbar.likelihoods.base import Likelihood
from errbar.utils.arrays import ArrayT, get_namespace

PLACEHOLDER_TARGET = 1.0
"""Replaces a missing target. It is in the support of every likelihood, so its terms are finite."""


def compute_observed_log_prob(
    likelihood: Likelihood, outputs: ArrayT, y: ArrayT, noise: ArrayT
) -> ArrayT:
    """Return `likelihood.log_prob`, without the terms of the entries of `y` that are NaN."""
    if likelihood.target_count > 1 and get_namespace(y).isnan(y).any():
        return compute_masked_log_prob(likelihood, outputs, y, noise)
    return likelihood.log_prob(outputs, y, noise)


def compute_masked_log_prob(
    likelihood: Likelihood, outputs: ArrayT, y: ArrayT, noise: ArrayT
) -> ArrayT:
    """Return `compute_observed_log_prob` for several targets, without reading `y` on the host."""
    xp, count = get_namespace(outputs), likelihood.target_count
    target_noise = noise.reshape((*noise.shape[:-1], noise.shape[-1] // count, count)).mT
    target_outputs = xp.moveaxis(likelihood.split_outputs_by_target(outputs), -2, -3)
    is_missing = xp.isnan(y.T)
    targets = xp.where(is_missing, PLACEHOLDER_TARGET, y.T)[..., None]
    terms = replace(likelihood, target_count=1).log_prob(target_outputs, targets, target_noise)
    return xp.sum(xp.where(is_missing, 0.0, terms), axis=-2)


def zero_missing(values: ArrayT, y: ArrayT) -> ArrayT:
    """Return `values` (..., rows, targets), such as residuals, with 0 wherever `y` is NaN."""
    xp = get_namespace(values)
    return xp.where(xp.isnan(y), 0.0, values)
